import pytest

from jupyter_dtrain.views.panel.draft import Draft
from tests.backends.conftest import faulty, remote  # noqa: F401


class FillableDraft(Draft):
    """A draft whose fields are filled in by name."""

    def __init__(self, **start):
        super().__init__({}, **start)

    def type(self, role="", **texts):
        fields = self.pool_fields(role) if role else [*self.option_fields(), *self.job_fields()]
        for name, text in texts.items():
            self.set({each.field: each for each in fields}[name], text, role)
        return self


@pytest.fixture
def draft(project):
    return FillableDraft
