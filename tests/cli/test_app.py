import json
import os
import resource
import subprocess
import sys

import pytest

from dispatcher.core.documents import MAX_FILE_BYTES
from tests.plugins import install, python

RUN = ["run", "rope_fp16", "-t", "emu:gfx942"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["runn"], "No such command"),
        (["run"], "Missing argument"),
        (["devices", "--jsno"], "No such option"),
        (["cache", "purge"], "No such command"),
        (["run", "rope_fp61"], "did you mean 'rope_fp16'"),
        (["run", "no/such.toml"], "cannot read no/such.toml"),
        (["run", "x" * 5000], "error: "),
        (["run", "/dev/zero"], "larger than the limit"),
        (["run", "rope_fp16", "-t", "cdua"], "did you mean 'cuda'"),
        (["run", "rope_fp16", "-t", ""], "unknown backend ''"),
        ([*RUN, "-t", "emu:gfx943"], "did you mean 'gfx942'"),
        ([*RUN, "--variant", "fast"], "no variant 'fast'"),
        ([*RUN, "--check", "ful"], "did you mean 'full'"),
        ([*RUN, "--seed", "-1"], "--seed"),
        ([*RUN, "--size", "seqlen"], "expected NAME=VALUE"),
        ([*RUN, "--size", "seqlne=3"], "did you mean 'seqlen'"),
        ([*RUN, "--size", "seqlen=many"], "seqlen is str 'many'"),
        ([*RUN, "--size", "rng=1"], "rng is not a size"),
        ([*RUN, "--size", "seqlen=2000000000", "--size", "batch=1000"], "hours"),
        ([*RUN, "--size", "seqlen=2000000000", "--size", "batch=2000000000"], "hours"),
        (["compile", "rope_fp16", "-a", "gfx942", "--size", "seqlen=2000000000"], "memory"),
        ([*RUN, "--set", "inplce=true"], "did you mean 'inplace'"),
        ([*RUN, "--set", "q=[1]"], "q is list"),
        ([*RUN, "--set", "inplace=true", "--set", "InPlace=false"], "got inplace twice"),
        ([*RUN, "--inputs", "x.npz", "--tensor", "q=x", "--set", "q=1"], "both --tensor and --set"),
        (["run", "fmha_fp16", "-t", "emu", "--size", "scale=1", "--set", "scale=2"], "both --size and --set"),
        (["run", "fmha_fp16", "-t", "emu", "--set", "scale=" + "9" * 400], "expected a finite number"),
        ([*RUN, "--tensor", "q=x"], "there is none"),
        ([*RUN, "--inputs", "missing.npz"], "missing.npz: No such file"),
        ([*RUN, "--inputs", "."], "Is a directory"),
        ([*RUN, "--inputs", "x.npz", "--size", "seqlen=3"], "--size shapes random inputs"),
        ([*RUN, "--output", "out.txt"], "expected a .safetensors or .npz"),
        ([*RUN, "--output", "no/such/out.npz"], "there is no folder"),
        (["validate", "quik"], "did you mean 'quick'"),
        (["validate", "{"], "not valid JSON"),
        (["validate", "--timeout", "soon"], "--timeout"),
        (["validate", "--save", "/dev/null"], "not a regular file"),
        (["compare", "one"], "at least two"),
        (["compare", "one", "two"], "cannot read one"),
    ],
    ids=lambda value: " ".join(value)[-50:] if isinstance(value, list) else "",
)
def test_a_mistake_exits_2_with_its_cause(cli, words, message):
    result = cli(*words)
    assert result.exit_code == 2
    assert message in result.stderr


def test_closed_output_streams_leave_the_exit_status():
    command = '"$0" -m dispatcher run rope_fp61 >&- 2>&-'
    assert subprocess.run(["sh", "-c", command, sys.executable], check=False).returncode == 2


def test_the_start_imports_no_commands_heavy_parts(tmp_path):
    heavy = ["dispatcher.validation", "jinja2", "msgpack", "ray", "torch"]
    done = python(tmp_path, "-c", f"import sys, dispatcher.cli; print(sys.modules.keys() & {heavy})")
    assert done.stdout == "set()\n", done.stderr


def test_with_json_an_error_is_json_too(cli):
    assert "did you mean" in json.loads(cli("run", "rope_fp61", "--json").stdout)["error"]


def test_devices_names_a_broken_plugin_and_lists_the_rest(tmp_path):
    install(tmp_path, "broken", "raise ImportError('no [b]libfoo')")
    install(
        tmp_path,
        "moody",
        "from dispatcher.plugin import Backend, hookimpl\n"
        "class Moody(Backend):\n"
        "    name = 'moody'\n"
        "    def status(self): raise OSError('no driver')\n"
        "    device = status\n"
        "@hookimpl\n"
        "def dispatcher_backends(): return [Moody()]\n",
    )
    done = python(tmp_path, "-m", "dispatcher", "devices")
    assert done.returncode == 0
    for text in ("'broken' is not loaded: ImportError: no [b]libfoo", "OSError: no driver", "emu:gfx942"):
        assert text in done.stdout


def test_a_backend_without_a_device_says_why_and_the_fix(cli):
    backends = {
        backend["name"]: backend for backend in json.loads(cli("devices", "--json").stdout)["backends"]
    }
    for name in ("cuda", "hip", "emu"):
        assert backends[name]["devices"] or (backends[name]["problem"] and backends[name]["fix"])


def test_cache_clear_removes_kernels_and_nothing_else(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCHER_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "a.kernel").write_bytes(bytes(100))
    (tmp_path / "kernels" / "notes.txt").touch()
    info = json.loads(cli("cache", "info", "--json").stdout)
    assert (info["folder"], info["entries"], info["bytes"]) == (str(tmp_path), 1, 100)
    assert "Removed 1 kernel" in cli("cache", "clear").stdout
    assert [path.name for path in (tmp_path / "kernels").iterdir()] == ["notes.txt"]


def test_past_a_limit_the_refusal_takes_little_time_and_memory(tmp_path):
    room = MAX_FILE_BYTES - 100
    axes = ", ".join(f"size{axis} = {list(range(100))}" for axis in range(1000))
    files = {
        "large": ("#" * (MAX_FILE_BYTES + 1), "larger than the limit of 1 MiB"),
        "arrays": ("a = " + "[" * room, "nested deeper than the limit of 32"),
        "objects": ('{"a":' * (room // 5), "nested deeper"),
        "dots": ("a." * (room // 2) + "a = 1", "nested deeper"),
        "quotes": ('a = "' + '\\"' * (room // 2), "not valid TOML"),
        "fields": ('op = "rope"\n' + "".join(f"field{n} = 1\n" for n in range(room // 16)), "unknown field"),
        "sweep": (f'[[case]]\nconfig = {{ op = "rope" }}\nsweep = {{ {axes} }}', "limit of 100,000"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    script = (
        "import sys; from dispatcher.cli import app\n"
        "for name in sys.argv[1:]:\n"
        "    print('status', app(['validate', name], standalone_mode=False), file=sys.stderr)"
    )

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    done = subprocess.run(
        [sys.executable, "-c", script, *(tmp_path / name for name in files)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        preexec_fn=cap,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for answer, (_, message) in zip(done.stderr.split("status 2\n")[:-1], files.values(), strict=True):
        assert message in answer
