import subprocess
import sys

from nerp.backbones.loading.resolve import resolve_backbone
from support.backbones import create_transformers_clip
from support.mock_hub import serve_mock_hub

LOOKUP_SCRIPT = """
import sys
from pathlib import Path

sys.modules.update(open_clip=None, transformers=None, huggingface_hub=None)  # importing them raises

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.store.workspace import Workspace

for name in sys.argv[2:]:
    print(resolve_backbone(Workspace(Path(sys.argv[1])), name, "").key)
"""


def test_cached_lookup_imports_no_model_library(workspace, tmp_path, monkeypatch):
    model = create_transformers_clip()
    model.save_pretrained("clip")
    model.save_pretrained("hub/org/clip")
    names = ["clip", "org/clip"]
    with serve_mock_hub(tmp_path, monkeypatch):
        expected_keys = [resolve_backbone(workspace, name, "").key for name in names]
    result = subprocess.run(
        [sys.executable, "-c", LOOKUP_SCRIPT, workspace.root, *names], capture_output=True, text=True
    )
    assert result.stdout.split() == expected_keys, result.stderr
