"""Makes imports cheaper in the launcher's own processes, where they are most of the time of a launch.

Nothing else depends on this, and it is never applied to a program that uses the API.
"""

import _io
import marshal
import posix
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType

_PACKAGES = __file__.rpartition("/agent_run/")[0]
_COMPILED = f".{sys.implementation.cache_tag}.pyc"
_HEADER_BYTES = 16
_UNUSED_WITH_MSGSPEC = ("textwrap", "msgspec.inspect", "msgspec.msgpack", "msgspec.toml", "msgspec.yaml")


def speed_up_imports() -> None:
    if not (sys.flags.optimize or sys.pycache_prefix):  # these put the compiled files elsewhere
        sys.meta_path.insert(0, _OwnModules())


class _OwnModules:
    """We know where our modules are, so the search that Python makes for each can be skipped."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("agent_run."):
            return None
        base = f"{_PACKAGES}/{name.replace('.', '/')}"
        for source in (f"{base}.py", f"{base}/__init__.py"):
            try:
                status = posix.stat(source)
            except OSError:
                continue
            spec = ModuleSpec(name, _Loader(name, source, status), origin=source)
            spec.submodule_search_locations = [base] if source.startswith(f"{base}/") else None
            return spec
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, status: "posix.stat_result") -> None:
        super().__init__(name, path)
        stamp = (int(status.st_mtime) & 0xFFFFFFFF) | (status.st_size & 0xFFFFFFFF) << 32
        self._header = MAGIC_NUMBER + bytes(4) + stamp.to_bytes(8, "little")  # as PEP 552 lays it out

    def exec_module(self, module: "ModuleType") -> None:
        module.__file__ = self.path
        exec(self._compiled() or self.get_code(self.name) or "", module.__dict__)

    def _compiled(self) -> "CodeType | None":
        """None leaves a file that is missing or out of date to Python."""
        directory, _, file = self.path.rpartition("/")
        try:
            with _io.FileIO(f"{directory}/__pycache__/{file[:-3]}{_COMPILED}") as compiled:
                data = compiled.readall()
        except OSError:
            return None
        return marshal.loads(memoryview(data)[_HEADER_BYTES:]) if data.startswith(self._header) else None


def use_plain_modules() -> None:
    """For the spawner and init, which are cloned often and should be small.

    These stand in for two modules that only add enums and containers to them, and load much else to do so.
    """
    for name, plain in (("signal", "_signal"), ("collections.abc", "_collections_abc")):
        sys.modules.setdefault(name, __import__(plain))


def load_msgspec() -> None:
    """Import it without the modules that it asks for and we never use, which are most of its time."""
    if sys.version_info < (3, 12):  # its datetime.py first defines, in Python, all that it then takes from C
        sys.modules.setdefault("datetime", __import__("_datetime"))
    unused = {
        "typing_extensions": None,  # msgspec does without, if the import fails
        **{name: _loaded_on_use(name) for name in _UNUSED_WITH_MSGSPEC},
        "platform": _loaded_on_use("platform", system=lambda: posix.uname().sysname),  # for 3.11's uuid
    }
    stand_ins = {name: stand_in for name, stand_in in unused.items() if name not in sys.modules}
    sys.modules.update(stand_ins)  # type: ignore[arg-type]
    try:
        __import__("msgspec")
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name, sys) is stand_in:
                del sys.modules[name]


def _loaded_on_use(name: str, **known: object) -> "ModuleType":
    """Whoever keeps this stand-in, and uses more of it than is `known`, gets the real module's."""
    stand_in = type(sys)(name)

    def load(attribute: str) -> object:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]
        __import__(name)
        return getattr(sys.modules[name], attribute)

    vars(stand_in).update(known, __getattr__=load)
    return stand_in
