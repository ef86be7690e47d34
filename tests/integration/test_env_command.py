"""What ranks say they loaded. The NCCL here is a stand-in library with only a version."""

import json
import shutil
import subprocess
import sys

import pytest
from sessions import users_environment


def build(path, version):
    path.parent.mkdir(exist_ok=True)
    source = f"int ncclGetVersion(int *code) {{ *code = {version}; return 0; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_env_reports_what_is_loaded_and_not_what_was_asked_for(tmp_path):
    loaded = build(tmp_path / "bundled/libnccl.so.2", 22907)
    asked = build(tmp_path / "module/libnccl.so.2.24.3", 22403)
    asked.with_name("libnccl.so.2").symlink_to(asked)
    plugin = build(tmp_path / "module/libnccl-net.so", 0)
    done = subprocess.run(
        [shutil.which("distrepro", path=f"{sys.prefix}/bin"), "env", "--ranks=2", "--json"],
        env=users_environment(
            LD_PRELOAD=f"{loaded}:{plugin}",
            LD_LIBRARY_PATH=str(asked.parent),
            LOADEDMODULES="gcc/13:aws-ofi-nccl/1.6.0:nccl/2.24.3",
            FI_AUTH_KEY="open sesame",
            UNRELATED="open sesame",
            CUDA_VISIBLE_DEVICES="",
            PYTHONHASHSEED="0",
        ),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [each["rank"] for each in result["environments"]] == [0, 1]
    # A CUDA build of torch maps its own NCCL as well.
    facts = result["environment"]
    versions, libraries = facts["nccl"], facts["nccl library"]
    assert ("2.29.7", str(loaded)) in zip(versions.split(", "), libraries.split(", "), strict=True)
    assert facts["plugin"] == str(plugin)
    has = f"ranks 0-1 loaded NCCL {versions} ({libraries})"
    assert result["warnings"] == [
        f"{has}, not the {asked} in LD_LIBRARY_PATH",
        f"{has}, not that of the loaded module nccl/2.24.3",
    ]
    assert "env FI_AUTH_KEY" in result["environment"]
    assert "sesame" not in done.stdout
