"""Finds a model's description on disk or on the Hugging Face hub. No weights are read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    _CACHED_NO_EXIST,
    constants,
    errors,
    get_session,
    hf_hub_download,
    try_to_load_from_cache,
)

from moetune._base.errors import MoetuneError, UnreachableError
from moetune._base.files import read_json
from moetune._planning.fields import CONFIG

QUANT_CONFIG = "hf_quant_config.json"


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    # ModelOpt checkpoints may declare their quantisation only in this second file.
    quant_config: dict[str, Any] | None = None

    @property
    def files(self) -> dict[str, Any]:
        """The content of the model's config files, by name."""
        return {CONFIG: self.config} | ({QUANT_CONFIG: q} if (q := self.quant_config) else {})


def model_path(model: str) -> Path:
    return Path(model).expanduser() if model.startswith("~/") else Path(model)


def describe(model: str, revision: str | None = None) -> Description:
    path = model_path(model)
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise MoetuneError(f"Cannot read the model {model[:200]}: {error.strerror}.") from None
    if not model.strip():
        raise MoetuneError("The model's name is empty.")
    if is_folder:
        return _from_disk(_find(path, CONFIG) or path / CONFIG)
    if exists:
        return _from_disk(path)
    if model.startswith(("/", ".", "~")) or model.lower().endswith(".json"):
        raise MoetuneError(f"There is no file or folder {model}.")
    return from_hub(model, revision)


def _from_disk(config: Path) -> Description:
    # Beside a file of another name, the second file may be some other model's.
    second = _find(config.parent, QUANT_CONFIG) if config.name.lower() == CONFIG else None
    return Description(read_json(config), read_json(second) if second else None)


def _find(folder: Path, name: str) -> Path | None:
    if (folder / name).is_file():
        return folder / name
    return next((path for path in sorted(folder.glob("*")) if path.name.lower() == name), None)


def check_hub() -> None:
    """Raise at once if the hub does not answer. A download would try again for half a minute."""
    if not constants.HF_HUB_OFFLINE:  # Then only the cache is read.
        try:
            get_session().head(constants.ENDPOINT, timeout=5)
        except Exception as error:
            raise _unavailable("its model", CONFIG, error) from None


def from_hub(model: str, revision: str | None) -> Description:
    config = _download(model, CONFIG, revision)
    if config is None:
        raise MoetuneError(f"The model {model} has no {CONFIG} on the Hugging Face hub.")
    if "quantization_config" in config:
        return Description(config)
    return Description(config, _download(model, QUANT_CONFIG, revision))


def _download(model: str, name: str, revision: str | None) -> dict[str, Any] | None:
    try:
        return read_json(Path(hf_hub_download(model, name, revision=revision)))
    except errors.HFValidationError:
        problem = f"Unknown model {model}: it is no file, folder or hub name"
    except errors.GatedRepoError:
        problem = f"The model {model} is gated: it needs a token (HF_TOKEN) with access to it"
    except errors.RepositoryNotFoundError:
        problem = (
            f"Unknown model {model}: the Hugging Face hub has none of that name. "
            "A private model needs a token (HF_TOKEN)"
        )
    except errors.RevisionNotFoundError:
        problem = f"The model {model} has no revision {revision}"
    except errors.LocalEntryNotFoundError as error:
        # Without an answer, a missing second file would make a quantised model seem unquantised.
        is_offline = isinstance(error.__cause__, errors.OfflineModeIsEnabled)  # as vLLM would be
        is_absent = try_to_load_from_cache(model, name, revision=revision) is _CACHED_NO_EXIST
        if name != CONFIG and (is_offline or is_absent):
            return None
        raise _unavailable(model, name, error.__cause__ or error) from None
    except errors.EntryNotFoundError:
        return None
    except MoetuneError:
        raise
    except Exception as error:  # Each version of the client has its own transport errors.
        raise _unavailable(model, name, error) from None
    raise MoetuneError(f"{problem}.")


def _unavailable(model: str, name: str, error: BaseException) -> MoetuneError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return MoetuneError(
            f"Unknown model {model}: the Hugging Face hub answered {status} for {name}. "
            "Check the name, and the token (HF_TOKEN) if the model is private."
        )
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return UnreachableError(f"Cannot get {model} from the Hugging Face hub: {reason}.")
