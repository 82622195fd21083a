import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"


@pytest.fixture(scope="session")
def program():
    """Finds a program by name. These checks never skip: a missing program is a failure."""

    def find(name, environment="programs"):
        found = shutil.which(
            name, path=os.pathsep.join([f"{TOOLS}/{environment}/bin", os.environ["PATH"], "/usr/sbin"])
        )
        assert found, f"{name} is missing: run scripts/install-deploy-tools"
        return found

    return find
