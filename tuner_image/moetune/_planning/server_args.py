"""Reads a server's arguments, and keeps only those that bear on its MoE layer or its step."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import takewhile
from typing import Any, Self

from moetune._base.errors import NothingToTuneError
from moetune._base.schema import explained
from moetune._formats.arguments import Kind, Role
from moetune._formats.engines import ENGINES
from moetune._kernel.layer import Parallelism
from moetune._kernel.serving import Overrides, Quantization, ServedDtype
from moetune._planning.command_line import END, find_launch
from moetune._planning.flag_parser import FlagParser, flags_of
from moetune._records.metrics_page import steps_in
from moetune._records.server import LayerFlags
from moetune._records.traffic import TrafficKind

_ALSO_CALLED = {
    "half": "float16",
    **dict.fromkeys(["experts_int8", "int8_per_channel_weight_only"], "int8_w8a16"),
    **dict.fromkeys(["w8a8_int8", "auto-round-int8"], "int8_w8a8"),
    "w8a8_fp8": "fp8_per_channel",
    # These leave the experts as the checkpoint has them.
    **dict.fromkeys(["", "online", "unquant", "nvfp4_weight_only", "mxfp4_hadamard32"], "auto"),
}
_PHASES: dict[str, TrafficKind] = {"kv_producer": "prefill", "prefill": "prefill"}
_PHASES |= {"kv_consumer": "decode", "decode": "decode"}
_PLAIN_VALUE = re.compile(r"[-\w.]{1,32}", re.ASCII)
_ASSIGNMENT = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_IMAGE = re.compile(r"[-\w./]*/vllm-openai\b")  # as in `docker run`
OF_A_POD = (Role.PORT, Role.API_SERVERS, Role.NODES, Role.LOCAL_DATA, Role.PEERS)
_NOT_OF_A_LAYER = (Role.MODEL, Role.REVISION, Role.TOKEN_LIMIT, Role.PHASE)
OF_A_STEP = (Role.DRAFT_MODEL, Role.STEP)
_PARALLELISM = (
    *(Role.TENSOR, Role.DATA, Role.PREFILL_CONTEXT, Role.EXPERT, Role.EXPERT_SIZE),
    *(Role.BALANCING, Role.REDUNDANT_EXPERTS),
)


@dataclass(frozen=True)
class ServerArgs:
    """A server's listed flags. Every question is answered with None if it cannot be told."""

    engine: str
    values: Mapping[str, str | None] = field(default_factory=dict)  # by the flag's name
    is_complete: bool = True  # False if the server may get further flags
    variables: Mapping[str, str | None] = field(default_factory=dict)  # the listed ones

    @classmethod
    def parse(cls, engine: str, words: Sequence[str]) -> Self:
        """Read the words after `vllm serve` or the like."""
        parser = FlagParser(engine)
        parser.read(words)
        return cls(engine, parser.values, parser.is_complete)

    @classmethod
    def of_command(cls, words: Sequence[str], engine: str) -> Self:
        """Read a server's whole command, or else only the arguments of this engine."""
        start = len(list(takewhile(_ASSIGNMENT.fullmatch, words)))
        start = next((at + 1 for at, word in enumerate(words) if _IMAGE.match(word)), start)
        engine, start, rest = find_launch(words) or (engine, start, words[start:])
        args = cls.parse(engine, list(takewhile(END.__ne__, rest)))
        given = filter(None, map(_ASSIGNMENT.fullmatch, words[:start]))
        return args.with_variables({each[1]: each[2] for each in given})

    def with_variables(self, env: Mapping[str, str | None]) -> Self:
        """Add the listed ones of these variables, where it does not have them itself."""
        given = {name: env.get(name, "") for name in ENGINES[self.engine].arguments.variables}
        plain = {k: v if _PLAIN_VALUE.fullmatch(v or "") else None for k, v in given.items()}
        listed = {name: value for name, value in plain.items() if given[name] != ""}
        return replace(self, variables={**listed, **self.variables})

    @property
    def known_variables(self) -> dict[str, str]:
        return {name: value for name, value in self.variables.items() if value is not None}

    def get(self, role: Role) -> str | None:
        """Return the value of a role's flag, or else its default, which may be empty."""
        flags = flags_of(self.engine, role)
        given = [flag for flag in flags if flag.name in self.values]
        if any(self.values[flag.name] is None for flag in given):
            return None
        if flags and not given and not self.is_complete:
            return None
        changed = [flag for flag in given if self.values[flag.name] != flag.default]
        if changed:
            return self.values[min(changed, key=lambda flag: flag.yields).name]
        return flags[0].default if flags else ""

    def number(self, role: Role, default: int = 1) -> int | None:
        return None if (value := self.get(role)) is None else int(value or default)

    def is_on(self, role: Role) -> bool | None:
        if any(self.values.get(flag.name) for flag in flags_of(self.engine, role)):
            return True
        return None if self.get(role) is None else False

    @property
    def model(self) -> str | None:
        return self.get(Role.MODEL) or None

    @property
    def moe_backend(self) -> str | None:
        return (name := self.get(Role.MOE_BACKEND)) and name.lower().replace("-", "_")

    @property
    def is_expert_parallel(self) -> bool | None:
        answers = [self.is_on(Role.EXPERT)]
        answers.append(None if (size := self.number(Role.EXPERT_SIZE)) is None else size > 1)
        if ENGINES[self.engine].arguments.all_to_all_implies_expert:
            answers.append(None if (name := self.get(Role.ALL_TO_ALL)) is None else name != "none")
        return any(answers) or (None if None in answers else False)

    @property
    def phase(self) -> TrafficKind | None:
        """`prefill` or `decode`, if it serves only that."""
        return _PHASES.get(self.get(Role.PHASE) or "")

    @property
    def nodes(self) -> int | None:
        """The pods that run the server together, as far as the flags that can be seen say."""
        seen = replace(self, is_complete=True)
        nodes, data = seen.number(Role.NODES), seen.number(Role.DATA)
        local = seen.number(Role.LOCAL_DATA, data or 1)
        if nodes != 1:
            return nodes
        if data and local and local < data:
            return -(-data // local)
        is_local = seen.get(Role.LOCAL_DATA) == "" or (data is not None and local == data)
        return 1 if is_local and seen.is_on(Role.PEERS) is False else None

    @property
    def why_no_file(self) -> str | None:
        """The flag or variable under which it reads no config file, whatever its backend."""
        listed = ENGINES[self.engine].arguments
        roles = (Role.NO_FILES, *[Role.ALL_TO_ALL] * listed.all_to_all_implies_expert)
        if self.variables.get(variable := listed.no_files_variable or "") == "1":
            return f"{variable}=1"
        return next(iter(self.words_of(*roles)), None)

    def check_reads_files(self) -> None:
        if why := self.why_no_file:
            title = ENGINES[self.engine].title
            raise NothingToTuneError(f"It has {why}, under which {title} reads no file.")

    @property
    def layer_flags(self) -> LayerFlags:
        draft, method = (self.get(Role.DRAFT) or "").lower(), self._word(Role.QUANTIZATION)
        is_own_draft = draft == "eagle" and self.draft_model in ("", self.model)
        config = {f.name: self.values.get(f.name) for f in flags_of(self.engine, Role.CONFIG)}
        return LayerFlags(
            draft=is_own_draft or draft.endswith(("mtp", "nextn")),
            config={k.partition(".")[2]: int(v) for k, v in config.items() if v and "." in k},
            quant_method="" if method in list(Quantization) else method,
            enforces_fusion=bool(self.is_on(Role.FUSION)),
        )

    @property
    def draft_model(self) -> str | None:
        """The name of its separate draft model, which is empty if it has none."""
        given = (self.values.get(f.name, "") for f in flags_of(self.engine, Role.DRAFT_MODEL))
        return next((name for name in given if name not in ("", "ngram")), "")

    @property
    def token_limit(self) -> int | None:
        """The most tokens that a MoE layer gets at once, if a flag limits that."""
        limit, ranks = self.number(Role.TOKEN_LIMIT, 0), self.number(Role.DATA)
        return limit * ranks if limit and ranks else None

    def steps_in(self, page: str) -> dict[int, float]:
        """Return the sizes of the server's steps, by its /metrics page."""
        ranks, limit = self.number(Role.DATA) or 1, self.number(Role.TOKEN_LIMIT, 0)
        api_servers = self.number(Role.API_SERVERS, 0)
        return steps_in(page, ranks=ranks, token_limit=limit, api_servers=api_servers)

    def unknown(self, *roles: Role) -> list[str]:
        """Return the flags of these roles whose values cannot be told, or of all that matter."""
        asked = roles or (*_PARALLELISM, Role.DTYPE, Role.QUANTIZATION, Role.CONFIG)
        names = []
        for role in (role for role in asked if self.get(role) is None):
            flags = flags_of(self.engine, role)
            flag = next((each for each in flags if self.values.get(each.name, "") is None), None)
            names.append(f"--{(flag or flags[0]).name}")
        return names

    def parallelism(self) -> Parallelism | None:
        expert = self.is_expert_parallel
        if expert is None or self.unknown(*_PARALLELISM):
            return None
        tensor, size = self.number(Role.TENSOR), self.number(Role.EXPERT_SIZE)
        balances = self.is_on(Role.BALANCING) or not flags_of(self.engine, Role.BALANCING)
        values = {
            "tensor": tensor,
            "data": self.number(Role.DATA),
            "prefill_context": self.number(Role.PREFILL_CONTEXT),
            "expert": expert,
            "expert_size": None if size in (1, tensor) else size,
            "redundant_experts": self.number(Role.REDUNDANT_EXPERTS, 0) if balances else 0,
        }
        with explained("The server's parallelism is wrong:"):
            return Parallelism.model_validate(values)

    def overrides(self) -> Overrides:
        """Return the types that the flags ask for. Any other method is in `layer_flags`."""
        method = self._word(Role.QUANTIZATION)
        return Overrides(
            dtype=ServedDtype(self._word(Role.DTYPE)),
            quantization=Quantization(method if method in list(Quantization) else "auto"),
            fuse_shared_experts=False if self.is_on(Role.NO_FUSION) else None,
        )

    def _word(self, role: Role) -> str:
        return _ALSO_CALLED.get(word := (self.get(role) or "").lower(), word)

    def adapters(self) -> tuple[int, int] | None:
        """Return the count and rank of its LoRA adapters, if they are of a kind that is timed."""
        count, rank = self.number(Role.MAX_LORAS), self.number(Role.LORA_RANK, 16)
        rank = rank and self.number(Role.EXPERT_LORA_RANK, rank)
        is_timed = self.is_on(Role.LORA) and self.is_on(Role.UNTIMED_LORA) is False
        return (count, rank) if is_timed and count and rank else None

    def with_values(self, values: Mapping[Role, object]) -> Self:
        """Return the arguments with these in place of their own."""
        new = self
        for role, value in values.items():
            text = ("true" if value else "") if isinstance(value, bool) else str(value)
            first = {flag.name: text for flag in flags_of(self.engine, role)[:1]}
            new = replace(new, values={**new.without(role).values, **first})
        return new

    def without(self, role: Role) -> Self:
        names = {flag.name for flag in flags_of(self.engine, role)}
        return replace(self, values={k: v for k, v in self.values.items() if k not in names})

    def with_parallelism(self, parallelism: Parallelism) -> Self:
        values = (
            *(parallelism.tensor, parallelism.data, parallelism.prefill_context),
            *(parallelism.expert, parallelism.expert_ranks),
            *(parallelism.redundant_experts > 0, parallelism.redundant_experts),
        )
        return self.with_values(dict(zip(_PARALLELISM, values, strict=True)))

    def words(self, *, with_model: bool = False, with_step: bool = False) -> tuple[str, ...]:
        """Return the known flags in one spelling and order, so that equal servers are equal.

        Those that do not shape a layer, such as the model's name, come only `with_model`. Those
        that change only the rest of a step come `with_step`.
        """
        left_out = (*OF_A_POD, *_NOT_OF_A_LAYER * (not with_model), *OF_A_STEP * (not with_step))
        return self.words_of(*(role for role in Role if role not in left_out))

    def words_of(self, *roles: Role) -> tuple[str, ...]:
        return tuple(
            f"--{flag.name}" + ("" if flag.kind in (Kind.SWITCH, Kind.PRESENCE) else f"={value}")
            for flag in ENGINES[self.engine].arguments.flags
            if (value := self.values.get(flag.name)) and value != flag.default
            if flag.role in roles
        )

    def unknown_of_step(self) -> list[str]:
        """Return the flags that change a step, and are given with a value that cannot be told."""
        flags = (flag for role in OF_A_STEP for flag in flags_of(self.engine, role))
        return [f"--{flag.name}" for flag in flags if self.values.get(flag.name, "") is None]

    def for_tuner(self) -> tuple[str, ...]:
        """Return words from which `parse` gives the tuner all that it needs of the server."""
        return *self.words(with_step=True), *(f"{name}=?" for name in self.unknown_of_step())

    def keywords(self) -> dict[str, Any]:
        """Return the flags as the keyword arguments of the engine's Python class."""
        keywords: dict[str, Any] = {}
        for word in self.words(with_step=True):
            name, _, text = word.removeprefix("--").partition("=")
            *outer, key = name.replace("-", "_").split(".")
            value: object = int(text) if text.isdecimal() else text or True
            match ENGINES[self.engine].arguments.by_name[name].kind:
                case Kind.DECIMAL:
                    value = float(text)
                case Kind.WORDS:
                    value = set(text.split(","))
            reduce(lambda each, part: each.setdefault(part, {}), outer, keywords)[key] = value
        return keywords


def largest_data_size(layouts: Iterable[ServerArgs], default: int = 1) -> int:
    """Return the data-parallel size by which the traffic of these servers is weighed."""
    return max(filter(None, (args.number(Role.DATA) for args in layouts)), default=default)
