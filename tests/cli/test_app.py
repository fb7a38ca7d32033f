import json
import os
import re
import resource
import signal
import subprocess
import sys

import pytest

from dispatcher.core.config.documents import MAX_FILE_BYTES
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
        (["run", "gemv_q5_k"], "shipped name; expected one of"),
        (["run", "gemm_q4_k"], "did you mean 'gemv_q4_k'"),
        (["compile", "-a", "sm_80", "sm_70", "rope_fp16"], "'sm_70' is an architecture that is not"),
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
        ([*RUN, "--size", "seqlen=many"], "seqlen: Input should be a valid integer, not 'many'"),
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
        (["validate", "--list", "--html", "l.html", "--seed", "0"], "no use for --html, --seed"),
        (["validate", "--list", "-t", "emu", "--check", "auto"], "no use for --target, --check"),
        (["validate", '{"targets": ["cpu"], "case": {"config": "rope_fp16"}}'], "suite: targets: unknown"),
        (["validate", '{"op": "rope", "target": "emu:x"}'], "case 'rope 1': target: unknown architecture"),
        (["compare", __file__, __file__], "are one file"),
        ([*RUN, "--output", "a.npz", "--output", "b.npz"], "--output is given 2 times"),
        (["validate", "--seed=1", "--seed", "2"], "--seed is given 2 times"),
        (["bench", "-t", "cuda", "--target", "hip"], "--target is given 2 times"),
        (["layout", "gfx942", "--svg", "picture.png"], "ends in .svg"),
        (["run", "rope_fp16", "-t", "GFX942"], "'emu:gfx942' to emulate it, or 'hip'"),
        (["run", "rope_fp16", "-t", "cpu"], "write 'emu'"),
        (["run", "rope_fp16", "-t", "gpu"], "write 'cuda'"),
        ([*RUN, "--size", "hdim=64"], "hdim is no size, but a field of the config"),
        ([*RUN, "--set", "style=half"], "style is a field of the config"),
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


def test_the_help_and_the_version_import_nothing_heavy(tmp_path):
    heavy = ["numpy", "ml_dtypes", "pluggy", "jinja2", "msgpack", "ray", "torch"]
    script = (
        "import sys; from dispatcher.cli.app import app\n"
        "for words in (['--version'], ['--help'], ['run', '--help'], ['cache', 'info']):\n"
        "    app(words, standalone_mode=False)\n"
        f"print(sys.modules.keys() & {heavy})"
    )
    done = python(tmp_path, "-c", script)
    assert done.stdout.endswith("\nset()\n"), done.stdout + done.stderr


@pytest.mark.parametrize(("module", "number"), [("typer", signal.SIGINT), ("numpy", signal.SIGTERM)])
def test_a_signal_during_the_imports_exits_130(tmp_path, module, number):
    (tmp_path / f"{module}.py").write_text(f"import signal; signal.raise_signal({int(number)})")
    # A shell's background job starts with Ctrl-C ignored.
    script = "import signal; signal.signal(2, signal.SIG_DFL); from dispatcher.cli import main; main()"
    done = python(tmp_path, "-c", script, "devices")
    assert (done.returncode, done.stderr) == (130, "error: interrupted\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("words", ["cache info --json", "cache info", "--help"])
def test_a_full_standard_output_exits_2(words, unbuffered):
    command = ["sh", "-c", f'"$0" -m dispatcher {words} >/dev/full', sys.executable]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert re.fullmatch("error: cannot write .*output: No space left on device\n", done.stderr)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("DISPATCHER_CACHE_DIR", "~no-such-user/x", ["cache", "info"]),
        ("DISPATCHER_TARGET", "foo", ["run", "rope_fp16"]),
        ("DISPATCHER_TARGET", "emu:foo", ["validate"]),
    ],
)
def test_a_wrong_variable_is_named(cli, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    result = cli(*words)
    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: {variable}")


def test_a_config_file_is_suggested_and_named(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.toml").write_text('op = "rope"\ntarget = "foo"')
    assert "did you mean 'my.toml'" in cli("run", "my").stderr
    assert "my.toml: target: unknown backend 'foo'" in cli("run", "my.toml").stderr
    assert cli("run", "my.toml", "-t", "emu").exit_code == 0


def test_a_float8_tensor_is_not_called_damaged(cli, tmp_path):
    header = json.dumps({"q": {"dtype": "F8_E5M2", "shape": [2], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "in").write_bytes(len(header).to_bytes(8, "little") + header + bytes(2))
    assert "q has dtype F8_E5M2" in cli(*RUN, "--inputs", tmp_path / "in").stderr


def test_flags_as_people_type_them(cli):
    assert cli(*RUN, "--size", "SeqLen=3", "--size", "NHeadK=1").exit_code == 0
    assert cli("layout", "GFX942", "--shape", "16X16X16", "--json").stdout.count("16x16x16") == 2
    result = cli("compile", "--arch", "gfx942", "gfx90a", "rope_fp16", "--variant", "none")
    assert "rope has no variant 'none'" in result.stderr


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
    (tmp_path / "kernels" / f"{'a' * 64}.kernel").write_bytes(bytes(100))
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
        "import sys; from dispatcher.cli.app import app\n"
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
