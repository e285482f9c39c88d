"""An operator: the fields that describe its calls, its configs, and the rule that maps a call to variants."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar, cast

from jitattn.cache_tools.entry import sha256
from jitattn.core import arch
from jitattn.core.artifact import Artifact
from jitattn.core.errors import brief, suggest
from jitattn.core.fields import ALL, Choice, Field, Size, as_int, band
from jitattn.core.keys import STANDARD_SIZES, KernelKey, Variant
from jitattn.runtime import manager
from jitattn.runtime.chooser import Contest, Decision
from jitattn.runtime.configs import Config, NamedConfig, Options

C = TypeVar("C", bound=NamedConfig)

defined: dict[str, Operator[Any]] = {}
_ONLY_CONFIG = [Config("default")]


def _check_fields(name: str, fields: Mapping[str, Field]) -> None:
    for word in (name, *fields):
        if not word.isidentifier() or word != word.lower():
            raise ValueError(f"operator and field names must be lower-case identifiers, got {word!r}")
    for word, field in fields.items():
        if word in ("op", "arch"):
            raise ValueError(f"{word!r} cannot be the name of a field")
        kinds = (Size,) if word in STANDARD_SIZES else (Choice,) if word == "dtype" else (Size, Choice)
        if not isinstance(field, kinds):
            raise TypeError(f"field {word!r} must be a {' or a '.join(kind.__name__ for kind in kinds)}")


class Operator(Generic[C]):
    """Puts a set of kernels behind the manager, the cache and shapes files, under `name`.

    `rule(key)` gives the variants that a call needs, or raises ValueError for one that it does not support.
    With `configs`, a list or a function from a key to one, it is `rule(key, config)`. The first config is the
    default. `shape_class(key)` names the calls that share a tuned config. All three are pure, need neither
    torch, the DSL nor a GPU, and change their answers only at the edges of the fields. `problem` names the
    function, as `"module:function"`, that makes a call for `jitattn tune` to check and time.
    """

    def __init__(
        self,
        name: str,
        rule: Callable[..., Sequence[Variant]],
        fields: Mapping[str, Field],
        *,
        configs: Sequence[C] | Callable[[KernelKey], Sequence[C]] | None = None,
        shape_class: Callable[[KernelKey], str] | None = None,
        problem: str | None = None,
    ) -> None:
        _check_fields(name, fields)
        if problem is not None and (not isinstance(problem, str) or ":" not in problem):
            raise ValueError(f"problem is named 'importable.module:function', got {brief(problem)}")
        self.name, self.fields, self.problem = name, dict(fields), problem
        self.shape_class = shape_class or self._bands
        self.variants: Callable[[KernelKey, C], Sequence[Variant]]
        self.variants = (lambda key, _: rule(key)) if configs is None else rule
        self._configs = cast(Sequence[C], _ONLY_CONFIG) if configs is None else configs
        self._checks = [(word, field.check) for word, field in fields.items()]
        placed = enumerate(fields.items(), start=1)  # in a call
        self._sizes = [(i, word, field.edges) for i, (word, field) in placed if isinstance(field, Size)]
        self._selections, self._decisions = manager.CallMemo(), manager.CallMemo()
        self._classes: dict[str, dict[str, list[KernelKey]]] = {}
        self._families: dict[str, dict[str, str]] = {}
        self._forced: str | None = None
        self._served: set[str] = set()
        # A file that runs twice, as a script and as a module, may define it twice.
        self.module: str = getattr(rule, "__module__", type(rule).__module__)
        self.is_built_in = self.module.startswith("jitattn.ops.")
        self._file = getattr(getattr(rule, "__code__", None), "co_filename", self.module)
        if (known := defined.get(name, self))._file != self._file:
            raise ValueError(f"an operator named {name!r} is already defined in {known._file}")
        defined[name] = self

    def select(self, *call: Any) -> tuple[C, tuple[Any, ...] | None]:
        """`select(device_index, *values)`, with the values in the order of `fields`.

        Returns the config that serves the call, and the functions of its variants in the rule's order. Under
        the `fallback` miss policy, None stands for the functions until they are compiled.
        """
        selections = self._selections
        selection = selections.get(call)
        if selection is None:
            return self._resolve(call)
        selections.hits += len(selection[1])
        return selection

    def load(self, *call: Any) -> tuple[Any, ...] | None:
        """As `select`, without the config."""
        selections = self._selections
        selection = selections.get(call)
        if selection is None:
            return self._resolve(call)[1]
        selections.hits += len(selection[1])
        return selection[1]

    def _resolve(self, call: tuple[Any, ...]) -> tuple[C, tuple[Any, ...] | None]:
        key, checked = self._key_of(call)
        decision = self._decide(key, checked)
        selection = cast(C, decision.config), manager.default().serve(key, decision)
        if selection[1] is not None:
            self._selections.remember(checked, selection)
        return selection

    def config_of(self, *call: Any) -> C:
        """The config that `select` would give, with nothing loaded, compiled or logged."""
        return cast(C, self._decide(*self._key_of(call)).config)

    def cached_of(self, best: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
        """Of two calls that give the same result, `best`, unless only the other's kernels are cached."""
        calls = [self._key_of(best), self._key_of(other)]
        decisions = itertools.starmap(self._decide, calls)
        return other if not self._forced and manager.default().takes_other(calls[0][0], *decisions) else best

    def _decide(self, key: KernelKey, call: tuple[Any, ...]) -> Decision:
        if self._forced:
            candidates = self.candidates(key)
            config = next((each for each in candidates if each.name == self._forced), candidates[0])
            self._served.add(config.name)
            return Decision(config, self.variants(key, config))
        # The calls between two edges share a decision. A user's is checked, since an edge may be undeclared.
        bucket = list(call)
        for i, _, edges in self._sizes:
            bucket[i] = bisect_right(edges, call[i])
        known: Any = self._decisions.get(tuple(bucket))
        if known and (
            self.is_built_in
            or (known.config in self.candidates(key) and self.variants(key, known.config) == known.variants)
        ):
            return known
        shape_class = self.shape_class(key)
        fingerprint = partial(self.fingerprint, key.pairing, shape_class)
        decision = manager.default().decide(
            Contest(key, call[0], shape_class, self.options(key), fingerprint)
        )
        self._decisions.remember(tuple(bucket), decision)
        return decision

    def _key_of(self, call: tuple[Any, ...]) -> tuple[KernelKey, tuple[Any, ...]]:
        """The key of a call, and the call as a memo may keep it."""
        if len(call) != len(self._checks) + 1:
            names = ", ".join(["device_index", *self.fields])
            raise TypeError(f"{self.name}.load takes ({names}), got {len(call)} values")
        if call[0] is None:
            raise TypeError(f"{self.name}.load needs a GPU's device_index, and got the None of a CPU tensor")
        device = call[0] if type(call[0]) is int else as_int("device_index", call[0])
        values = {
            name: check(name, value) for (name, check), value in zip(self._checks, call[1:], strict=True)
        }
        # Sizes as checked, so that the memo never keeps a caller's tensor alive. Choices as given,
        # for torch.bfloat16 does not equal the "bf16" that it stands for.
        kept = [device, *call[1:]]
        for i, name, _ in self._sizes:
            kept[i] = values[name]
        return KernelKey._of_checked(self.name, arch.device_pairing(device), values), tuple(kept)

    def candidates(self, key: KernelKey) -> list[C]:
        """The configs that fit a key, the default first, and last the unproven that its target can run."""
        listed = self._configs(key) if callable(self._configs) else self._configs
        try:
            names, proven = {config.name for config in listed}, [config for config in listed if config.proven]
        except AttributeError:
            raise TypeError(
                f"each config of {self.name} must be a jitattn.Config, got {brief(listed)}"
            ) from None
        if len(names) < len(listed):
            raise ValueError(f"two configs of {self.name} have the same name")
        if not proven:
            raise ValueError(f"{self.name} has no config that can be the default of {key}")
        if len(proven) == len(listed):
            return proven
        return proven + [
            x for x in listed if x.awaits_trial(key.target) or (x.family, key.target) in arch.EMULATIONS
        ]

    def options(self, key: KernelKey) -> Options:
        return {config: self.variants(key, config) for config in self.candidates(key)}

    def rule(self, key: KernelKey) -> Sequence[Variant]:
        """The variants of a key's default."""
        return self.variants(key, self.candidates(key)[0])

    def _bands(self, key: KernelKey) -> str:
        """The class of shape unless one is given: each choice, and each size between its edges."""
        return " ".join(
            band(name, key[name], field.edges) if isinstance(field, Size) else f"{name}={key[name]}"
            for name, field in self.fields.items()
        )

    def complete(self, key: KernelKey) -> KernelKey:
        """The key with its values checked, and defaults in place of the fields that it omits.

        A field with no single default may be omitted where all its values need the same variants.
        """
        given = key.fields
        for name in given.keys() - self.fields.keys():
            raise ValueError(f"{self.name} has no field {name!r}; {suggest(name, list(self.fields))}")
        values, undecided = {}, {}
        for name, field in self.fields.items():
            value = given.get(name, field.default)
            if value is ALL and name in STANDARD_SIZES:
                value = 1
            elif value is ALL:
                undecided[name] = field.every()
                value = undecided[name][0]
            values[name] = field.check(name, value)
        first = KernelKey._of_checked(self.name, key.pairing, values)
        for combination in itertools.islice(itertools.product(*undecided.values()), 1, None):
            other = values | dict(zip(undecided, combination, strict=True))
            if self._answer(KernelKey._of_checked(self.name, key.pairing, other)) != self._answer(first):
                names = [name for name in undecided if other[name] != values[name]]
                raise ValueError(f"a key of {self.name} needs {' and '.join(names)}")
        return first

    def _answer(self, key: KernelKey) -> tuple[Variant, ...] | None:
        """The rule's variants, or None if it refuses the key."""
        with suppress(ValueError):
            return tuple(self.rule(key))
        return None

    def _buckets(self, pairing: str) -> Iterator[KernelKey]:
        for values in itertools.product(*(field.every() for field in self.fields.values())):
            yield KernelKey._of_checked(self.name, pairing, dict(zip(self.fields, values, strict=True)))

    def every_key(self, pairing: str) -> Iterator[KernelKey]:
        """A key of every bucket that the operator serves on an architecture."""
        return (key for key in self._buckets(pairing) if self._answer(key) is not None)

    def tunable_classes(self, keys: Iterable[KernelKey]) -> dict[str, list[KernelKey]]:
        """Those of the keys that have a choice of config, by class of shape."""
        classes: dict[str, list[KernelKey]] = {}
        for key in keys:
            if len(self.candidates(key)) > 1:
                classes.setdefault(self.shape_class(key), []).append(key)
        return classes

    def fingerprint(self, pairing: str, shape_class: str) -> str:
        """A hash of all the configs and kernels of a class, whichever DSL builds them."""
        if pairing not in self._classes:
            self._classes[pairing] = self.tunable_classes(self.every_key(pairing))
        configs, needs = set[NamedConfig](), {}
        for key in self._classes[pairing].get(shape_class, ()):
            configs.update(options := self.options(key))
            needs.update(dict.fromkeys(itertools.chain(*options.values()), key))
        kernels = (min(Artifact(key, variant).names) for variant, key in needs.items())
        return sha256("\n".join(sorted([*map(repr, configs), *kernels])).encode())

    def config_names(self, pairing: str) -> list[str]:
        """The names of all that are a candidate for some key on an architecture."""
        if pairing not in self._families:
            found: dict[str, str] = {}
            for key in self._buckets(pairing):
                with suppress(ValueError):  # the rule is slow, so it is asked only about a new name
                    new = {x.name: x.family for x in self.candidates(key) if x.name not in found}
                    found |= new if new and self._answer(key) is not None else {}
            self._families[pairing] = found
        return list(self._families[pairing])

    def emulated_names(self, pairing: str) -> list[str]:
        """Those of them that run through the emulator, as some do for `sm100@sm90`."""
        names, target = self.config_names(pairing), arch.split(pairing)[1]
        return [name for name in names if (self._families[pairing][name], target) in arch.EMULATIONS]

    @contextmanager
    def force(self, name: str) -> Iterator[set[str]]:
        """Serve the whole process with this config, faulty or not, and other keys with their defaults.

        It gives the set of the configs that calls take meanwhile.
        """
        if not any(name in self.config_names(each) for each in arch.TARGETS):
            known = sorted({other for each in arch.TARGETS for other in self.config_names(each)})
            raise ValueError(f"{self.name} has no config {brief(name)}; {suggest(name[:40], known)}")
        previous, self._forced, self._served = (self._forced, self._served), name, set()
        manager.forget_calls()
        try:
            yield self._served
        finally:
            self._forced, self._served = previous
            manager.forget_calls()

    def __repr__(self) -> str:
        return f"<Operator {self.name}({', '.join(self.fields)})>"
