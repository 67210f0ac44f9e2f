import signal

import pytest
from transformers.utils import logging

from tests import tiny

logging.disable_progress_bar()
# A shell's background jobs ignore Ctrl-C, and the servers that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def bare_folder(tmp_path_factory):
    """The weights of `tiny.model()`, with no tokenizer."""
    path = tmp_path_factory.mktemp("bare")
    tiny.build().save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`tiny.speaker()`, saved."""
    path = tmp_path_factory.mktemp("speaker")
    for part in (tiny.speaker().hf_model, tiny.speaker().tokenizer):
        part.save_pretrained(path)
    return path
