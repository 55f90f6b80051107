# Teaches Argo CD the health of moetune's resources:
#   kubectl patch configmap argocd-cm -n argocd --patch-file examples/argocd/health.yaml
data:
  resource.customizations.health.moetune.dev_MoeTuningJob: &health |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The controller has not yet seen this spec."}
    end
    local health = "Progressing"
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Stalled" and condition.status == "True" then
        return {status = "Degraded", message = condition.message}
      elseif condition.type == "Ready" and condition.status == "True" then
        health = "Healthy"
      elseif condition.type == "Ready" and condition.reason == "Suspended" then
        health = "Suspended"
      end
    end
    return {status = health, message = status.message or ""}
  resource.customizations.health.moetune.dev_MoeTuningPolicy: *health
