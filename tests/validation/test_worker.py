import pickle
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

from dispatcher.validation.worker import pack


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
