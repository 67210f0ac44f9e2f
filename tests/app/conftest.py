import pytest

import explorer as ex
from tests import tiny
from tests.app.view import View


@pytest.fixture
def show():
    views = []

    def show(policy=None, model=None, **options):
        views.append(View(ex.Explorer(model or tiny.speaker(), policy=policy, **options)))
        return views[-1].rest()

    yield show
    for view in views:
        view.explorer.close()
        view.rest()


@pytest.fixture
def view(show):
    return show()
