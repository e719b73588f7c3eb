import gc
import sys

import pytest

from common.extras import import_quickly


def test_the_collector_rests_during_an_import_and_only_then(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import gc\ncollecting = gc.isenabled()\n")
    monkeypatch.syspath_prepend(tmp_path)
    import_quickly("heavy")
    assert not sys.modules.pop("heavy").collecting
    with pytest.raises(ModuleNotFoundError):
        import_quickly("not_a_module")
    assert gc.isenabled()
    gc.unfreeze()
