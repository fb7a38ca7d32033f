import pickle
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

from dispatcher.validation.pickling import pack
from tests.plugins import python


def test_a_loose_plugins_code_travels_while_another_thread_packs(monkeypatch):
    module = types.ModuleType("loose_config")
    exec("class Config: factor = 3", vars(module))
    packing = threading.Event()

    class Slow:
        def __reduce__(self):
            packing.set()
            time.sleep(0.2)
            return int, ()

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setitem(sys.modules, module.__name__, module)
        other = pool.submit(pack, Slow(), [module])
        assert packing.wait(30)
        packed = pack(module.Config(), [module])
        other.result()
    assert pickle.loads(packed).factor == 3


def test_a_module_that_registers_its_plugin_on_import(tmp_path):
    (tmp_path / "eager.py").write_text(
        "from dispatcher import register_plugin\n"
        "from tests.validation import lab\n"
        "class Plugin:\n"
        "    dispatcher_ops = staticmethod(lab.dispatcher_ops)\n"
        "    dispatcher_backends = staticmethod(lab.dispatcher_backends)\n"
        "register_plugin(Plugin())\n"
    )
    code = "import eager, dispatcher; print(dispatcher.validate({'op': 'scale'}, 'lab:good').summary)"
    done = python(tmp_path, "-c", code)
    assert done.stdout == "1 passed\n", done.stderr
