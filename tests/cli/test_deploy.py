"""The wheel, the serving install, and the shell steps of the workflow and the Dockerfile.

Hosts are real virtual environments with the real wheel. Their other packages are links to this
environment's, so the steps that download (`pip install`) are not run, and neither are GitHub's actions
nor Docker itself.
"""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import support
import yaml
from packaging.requirements import Requirement
from support import ROOT

from jitattn.core import toolchain

DEPLOY, OWN_KERNEL = ROOT / "examples/deploy", ROOT / "examples/own_kernel"
SERVING = [line for line in (DEPLOY / "requirements-serving.txt").read_text().splitlines() if line[0] != "#"]
PIP = (sys.executable, "-m", "pip", "--isolated")
SHAPES = "arch: sm90\nkernels: [{op: on_host, value: [3, 4]}]\n"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a source zip, in which a symlink is a text file that holds its target."""
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(folder / "source.zip", "w") as archive:
        for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "jitattn/py.typed"):
            archive.write(ROOT / name, name)
        for name in ("kernels", "cache_tools"):
            archive.writestr(f"jitattn/{name}", f"../{name}")
        for name in ("jitattn", "kernels", "cache_tools"):
            for path in (ROOT / name).rglob("*"):  # it does not follow symlinks
                if path.suffix in (".py", ".c", ".cu"):
                    archive.write(path, path.relative_to(ROOT))
    options = ("--no-deps", "--no-build-isolation", "--no-index")
    built = support.run(*PIP, "wheel", *options, "source.zip", cwd=folder)
    assert built.code == 0, built.err
    return next(folder.glob("*.whl"))


def with_dependencies(requirements):
    """The installed distributions that these requirements lead to."""
    found, pending = {}, [Requirement(text) for text in requirements]
    while pending:
        wanted = pending.pop()
        if (label := (wanted.name.lower(), *wanted.extras)) not in found:
            distribution = found[label] = metadata.distribution(wanted.name)
            for needed in map(Requirement, distribution.requires or ()):
                extras = ("", *wanted.extras)
                if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                    pending.append(needed)
    return found.values()


class Host:
    """An environment with the wheel, the toy operators as a plug-in, and only the given packages."""

    def __init__(self, folder, wheel, requirements, *, c_compiler):
        venv.create(folder, symlinks=True)
        self.bin, site = folder / "bin", next(folder.glob("lib/*/site-packages"))
        options = ("--no-deps", "--no-index", "--no-compile")
        installed = support.run(*PIP, "--python", self.bin / "python", "install", *options, wheel)
        assert installed.code == 0, installed.err
        for distribution in with_dependencies(requirements):
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(distribution.locate_file(top))
        (site / "toys").symlink_to(ROOT / "tests/toys")
        (plugin := site / "toys-1.dist-info").mkdir()
        (plugin / "METADATA").write_text("Name: toys\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text("[jitattn.operators]\ntoys = toys\n")
        self.path = f"{self.bin}:{os.environ['PATH']}" if c_compiler else str(self.bin)

    def shell(self, script, cwd, **variables):
        variables = {"PATH": self.path, "PYTHONPATH": None, "CC": None, **variables}
        return support.run(shutil.which("bash"), "-e", "-c", script, cwd=cwd, **variables)


@pytest.fixture(scope="module")
def server(tmp_path_factory, wheel):
    return Host(tmp_path_factory.mktemp("server"), wheel, [*SERVING, "nvidia-cuda-runtime"], c_compiler=False)


def modules_of(source):
    """Where each module of a source zip belongs in the wheel."""
    with zipfile.ZipFile(source) as archive:
        names = [name for name in archive.namelist() if name.endswith(".py") and "/" in name]
    return {f"jitattn/{name.removeprefix('jitattn/')}" for name in names}


def test_the_wheel_has_every_module_under_one_name_and_the_serving_list_has_its_dependencies(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        fields = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"jitattn"}
    assert {"jitattn/py.typed", "jitattn/emulator/shim.c", "jitattn/emulator/tcgen05.cu"} <= set(names)
    assert {name for name in names if name.endswith(".py")} == modules_of(wheel.parent / "source.zip")
    required = set(map(Requirement, re.findall(r"^Requires-Dist: ([^;\n]+)$", fields, re.MULTILINE)))
    optional = {Requirement("cryptography>=42"), Requirement("numpy")}
    (compiler,) = (each for each in required if each.name == "nvidia-cutlass-dsl")
    assert (required | optional) - {compiler} == set(map(Requirement, [*SERVING, "cuda-python"]))
    assert compiler.extras == {f"cu{toolchain.CUDA_MAJOR}"}
    allowed = compiler.specifier.filter(["4.7.1", "4.8.0", "4.8.1", "4.9.0", "4.9.1", "4.9.2"])
    assert set(allowed) == set(toolchain.DSL_VERSIONS)


def test_the_checkouts_kernels_folder_does_not_shadow_an_installed_package(write, tmp_path):
    write("site/kernels/__init__.py", "origin = 'installed'")
    code = "import kernels; print(kernels.origin)"
    assert (
        support.run(sys.executable, "-c", code, cwd=ROOT, PYTHONPATH=tmp_path / "site").out == "installed\n"
    )


def expand(text, shard, shards):
    return text.replace("${{ matrix.shard }}", str(shard)).replace(
        "${{ strategy.job-total }}", str(len(shards))
    )


@pytest.mark.compiler
def test_the_workflows_steps_build_shards_and_check_them_with_only_what_they_install(wheel, tmp_path):
    workflow = yaml.safe_load((DEPLOY / "prebuild-kernels.yml").read_text())
    (uploads := tmp_path / "uploads").mkdir()
    for name, job in workflow["jobs"].items():
        install, *scripts = (step["run"] for step in job["steps"] if "run" in step)
        packages = install.splitlines()[1].replace("'", "").split()[2:]
        host = Host(tmp_path / f"{name}-host", wheel, packages, c_compiler=name == "build")
        shards = job.get("strategy", {}).get("matrix", {}).get("shard", [0])
        for shard in shards:
            shutil.copytree(uploads, runner := tmp_path / f"{name}{shard}")
            (runner / "shapes.yaml").write_text(SHAPES)

            variables = {
                key: expand(text, shard, shards)
                for key, text in (workflow["env"] | job.get("env", {})).items()
            }
            result = host.shell("".join(scripts), runner, **variables)
            assert result.code == 0, result.err
            shutil.copy(runner / expand(job["steps"][-1]["with"]["path"], shard, shards), uploads)
    assert result.out.splitlines()[1:] == ["2 cached, 0 missing", "2 entries exported to kernels.tar"]


SERVE = """
import importlib.util, shutil, torch, jitattn
assert not importlib.util.find_spec("cutlass") and not shutil.which("cc")
x = torch.zeros(2, dtype=torch.int32)
jitattn.CompileManager().load(jitattn.KernelKey("on_host", "sm90", value=4))[0](x)
print(x.tolist())
for policy in (None, "compile"):
    try:
        jitattn.CompileManager(on_miss=policy).load(jitattn.KernelKey("on_host", "sm90", value=5))
    except jitattn.JitAttnError as error:
        print(type(error).__name__, str(error).splitlines()[0])
"""


@pytest.mark.compiler
def test_the_dockerfiles_steps_give_a_stage_that_serves_with_no_dsl_and_no_c_compiler(
    wheel, server, tmp_path
):
    builder = Host(tmp_path / "host", wheel, [*SERVING, "nvidia-cutlass-dsl[cu13]"], c_compiler=True)
    (shapes := tmp_path / "shapes.yaml").write_text(SHAPES)
    variables, ran = {}, []
    for verb, text in re.findall(r"^([A-Z]+) (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE):
        if verb == "FROM":
            (stage := tmp_path / text.split()[-1]).mkdir()
            host = builder if stage.name == "build" else server
        elif verb == "ENV":
            variables.update([text.replace("/opt", str(stage)).split("=")])
        elif verb == "COPY" and not text.startswith(". "):  # the wheel stands in for the checkout
            *options, source, target = text.split()
            source = tmp_path / source.replace("/opt", "build") if options else ROOT / source
            source = shapes if source.name == "$SHAPES" else source
            subprocess.run(["cp", "-r", source, target.replace("/opt", str(stage))], check=True)
        elif verb == "RUN" and text.startswith("pip wheel"):
            (stage / "wheels").mkdir()
            shutil.copy(wheel, stage / "wheels")
        elif verb == "RUN" and not text.startswith("pip install"):
            ran.append(host.shell(text.replace("/opt", str(stage)), stage, **variables))
    assert [result.code for result in ran] == [0, 0] and ran[1].out == "2 cached, 0 missing\n", ran

    served = server.shell('python -c "$SERVE"', stage, SERVE=SERVE, **variables)
    assert served.code == 0, served.err
    output, miss, no_compiler = served.out.splitlines()
    assert output == "[4, 4]" and miss.startswith("CacheMissError") and "params.value is" in miss
    assert "needs the CuTe DSL, which is not installed: pip install" in no_compiler
    assert server.shell("jitattn doctor", stage, **variables).code == 0


@pytest.mark.compiler
def test_the_steps_for_an_engines_image_leave_a_cache_that_serves(wheel, tmp_path):
    host = Host(tmp_path / "host", wheel, [*SERVING, "nvidia-cutlass-dsl[cu13]"], c_compiler=True)
    (tmp_path / "shapes.yaml").write_text(SHAPES.replace("arch: sm90\n", ""))
    text = (DEPLOY / "engine.Dockerfile").read_text().replace("/opt", str(tmp_path))
    steps = re.findall(r"^(?:ARG|ENV) (.*)|^RUN (jitattn .*)", text, re.MULTILINE)
    ran = host.shell("\n".join(command or f"export {setting}" for setting, command in steps), tmp_path)
    assert ran.code == 0 and ran.out.endswith("2 cached, 0 missing\n"), ran


def test_the_workflows_pass_actionlint():
    if not shutil.which("actionlint") and not os.environ.get("CI"):
        pytest.skip("actionlint is not installed")
    workflows = [DEPLOY / "prebuild-kernels.yml", *ROOT.glob(".github/workflows/*.yml")]
    assert support.run("actionlint", *workflows) == (0, "", "")


@pytest.mark.compiler
def test_the_own_kernel_example_builds_with_no_gpu():
    options = ("--module", OWN_KERNEL / "scale_op.py", "--shapes", OWN_KERNEL / "shapes.yaml", "--json")
    result = support.run(sys.executable, "-m", "jitattn", "warmup", *options)
    assert result.code == 0, result.err
    assert [(row["op"], Path(row["path"]).is_file()) for row in result.json["artifacts"]] == [
        ("scale", True)
    ] * 4
