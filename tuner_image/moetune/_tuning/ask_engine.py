"""Asks the engine which MoE layers a server has, and falls back to `plan` if it cannot tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from moetune._base.errors import MoetuneError, NothingToTuneOnGpuError
from moetune._formats.arguments import Role
from moetune._formats.engine import Engine, Feature
from moetune._kernel.protocol import WorkerFactory
from moetune._kernel.setup import Backend, ServedLayer
from moetune._kernel.shape import Shape
from moetune._planning.drafts import with_local_draft, without_speculation
from moetune._planning.server_args import ServerArgs
from moetune._records.server import Planning, ServerWork, unpack
from moetune._runner.process import EngineProcess
from moetune._runner.ray_runtime import local_worker_env

_MAX_NOTE = 250


@dataclass(frozen=True)
class Answer:
    shapes: Sequence[Shape]
    planning: Planning | None = None
    backends: Mapping[Shape, Backend] = field(default_factory=dict)


class Question:
    """Starts the engine's process at once, so that its import overlaps the start of the tuning."""

    def __init__(self, engine: Engine, server: ServerWork, asker: WorkerFactory | None) -> None:
        self._engine, self._server, self._process = engine, server, None
        self._worker_env = local_worker_env()
        if asker and server.packed_files:
            self._process = EngineProcess(self._worker_env, asker)

    def answer(self, planned: Sequence[Shape]) -> Answer:
        try:
            layers = self._ask()
        except MoetuneError as error:
            why = f"{self._engine.title} was not asked for the server's layers: {error}"
            if not planned:
                raise MoetuneError(f"{self._server.plan_error} {why}") from None
            return Answer(planned, Planning(source="plan", note=why[:_MAX_NOTE]))
        finally:
            self.close()
        backends = self._tunable(layers, planned)
        note = self._disagreement(planned, list(backends))
        return Answer(list(backends), Planning(source="engine", note=note[:_MAX_NOTE]), backends)

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._worker_env.clean_up()

    def _ask(self) -> list[ServedLayer]:
        if Feature.ASK not in self._engine.features:
            raise MoetuneError("moetune has no way to ask it.")
        if self._process is None:
            raise MoetuneError("this tuning has no engine, or not the model's config.")
        files, call = unpack(self._server.packed_files), self._process.call
        layouts = (ServerArgs.parse(self._engine.name, flags) for flags in self._server.flags)
        asked = (with_local_draft(args, files) or without_speculation(args) for args in layouts)
        return [
            layer
            for flags in dict.fromkeys(a.without(Role.STEP).words(with_step=True) for a in asked)
            for layer in call("layers", files, flags)
        ]

    def _tunable(
        self, layers: Sequence[ServedLayer], planned: Sequence[Shape]
    ) -> dict[Shape, Backend]:
        """Return one shape for each file, with its backend. The commonest layer gets the file."""
        title = self._engine.title
        if not layers:
            raise MoetuneError(f"{title} builds no mixture-of-experts layer for this server.")
        if any(layer.backend.name.startswith("BATCHED") for layer in layers):
            raise MoetuneError(f"{title} would use a batched kernel, which is not timed.")
        by_file: dict[str, tuple[Shape, Backend]] = {}
        is_joined = any(shape.joined_lora for shape in planned)
        for layer in sorted(layers, key=lambda layer: -layer.count):
            if layer.shape:
                shape = replace(layer.shape, joined_lora=is_joined)
                by_file.setdefault(self._engine.file_name(shape, ""), (shape, layer.backend))
        if not by_file:
            raise NothingToTuneOnGpuError(
                f"{title} serves these experts with {layers[0].backend.name}, and its Triton "
                "backend cannot, so there is nothing to tune on this GPU."
            )
        return dict(by_file.values())

    def _disagreement(self, planned: Sequence[Shape], asked: Sequence[Shape]) -> str:
        if set(map(str, planned)) == set(map(str, asked)):
            return ""
        estimate = "; ".join(map(str, planned)) or "nothing"
        return (
            f"{self._engine.title} builds other layers than moetune plan, which finds {estimate}."
        )
