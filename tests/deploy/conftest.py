import os
import shutil

import pytest
from deploying import contained, run

from programs import need


@pytest.fixture(scope="session")
def debian(tmp_path_factory):
    """A minimal system with Python, of this machine's release. Tests change only copies of it."""
    root = tmp_path_factory.mktemp("debian") / "root"
    release = run("sh", "-c", '. /etc/os-release; echo "$VERSION_CODENAME"').strip()
    packages = "--include=python3,python3-venv,ca-certificates"
    mirror = os.environ.get("DEBIAN_MIRROR", "").split()
    run(*contained(), need("debootstrap"), "--variant=minbase", packages, release, root, *mirror)
    shutil.rmtree(root / "var/cache/apt/archives")
    yield root
    shutil.rmtree(root)
