import os
import uuid

import pytest

from nerp.errors import NerpError
from nerp.store.workspace import Workspace
from nerp.utils.files import HOST_ID, write_atomically

UNUSED_PID = 2**22 + 1  # above Linux's maximum
EPOCH_TIMES = (0, 0)


@pytest.mark.parametrize("name", [b"back\\slash", b"caf\xe9"])
def test_unsupported_path_is_rejected_before_any_write(tmp_path, name):
    with pytest.raises(NerpError, match="must be valid UTF-8 and contain no backslash"):
        Workspace(tmp_path / os.fsdecode(name))
    assert not list(tmp_path.iterdir())


def test_newer_format_version_is_rejected(workspace):
    (workspace.root / "nerp-format.json").write_text('{"format": 2}')
    with pytest.raises(NerpError, match="newer nerp"):
        Workspace(workspace.root)


def test_only_stale_temporaries_are_removed(workspace):
    def create_temporary(owner_suffix, times=None):
        path = workspace.root / f".{uuid.uuid4().hex}{owner_suffix}.draft"
        path.touch()
        os.utime(path, times)
        return path

    other_host_path = create_temporary(f"-00000000-{UNUSED_PID}")
    recent_path = create_temporary("")
    user_path = create_temporary("-user-created-file", EPOCH_TIMES)
    create_temporary(f"-{HOST_ID}-{UNUSED_PID}")
    create_temporary("", EPOCH_TIMES)
    with write_atomically(workspace.root / "output") as active_path:
        active_path.touch()
        workspace.remove_stale_temporaries()
        assert set(workspace.root.glob(".*")) == {active_path, other_host_path, recent_path, user_path}
