from hypothesis import settings
from transformers.utils import logging

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
logging.disable_progress_bar()
