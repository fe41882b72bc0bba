"""Hide progress bars, and those of the libraries' warnings that kleash deals with itself. Others show."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import transformers
from peft.tuners.lora import model as lora_model

from kleash.world import PROCESS_STATE

_WARNED = (
    "fan_in_fan_out is set to",  # peft sets it rightly for each layer, and then says so.
    # `adapters.merge_adapters` unties the weights that an adapter sets apart, and only those.
    "Input and output embeddings are no longer tied",
    "Model with `tie_word_embeddings=True`",
    "Model has `tie_word_embeddings=True`",
)


@contextmanager
def not_logging(logger: str, text: str) -> Iterator[None]:
    def shows(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    logging.getLogger(logger).addFilter(shows)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(shows)


@contextmanager
def hiding_bitsandbytes() -> Iterator[None]:
    """peft imports bitsandbytes if it is installed, which takes seconds, asks the hub for a kernel and warns.

    peft is never given one of its layers here, even under --quantize.
    """
    with ExitStack() as stack:
        for name in ("is_bnb_available", "is_bnb_4bit_available"):
            stack.callback(setattr, lora_model, name, getattr(lora_model, name, None))
            setattr(lora_model, name, lambda: False)
        yield


@contextmanager
def quietly() -> Iterator[None]:
    # transformers also patches torch, for all threads, while it loads a model.
    with PROCESS_STATE, hiding_bitsandbytes(), ExitStack() as stack:
        if transformers.utils.logging.is_progress_bar_enabled():
            transformers.utils.logging.disable_progress_bar()
            stack.callback(transformers.utils.logging.enable_progress_bar)
        # Sampling takes only stop ids from a generation config, and an export makes it valid.
        stack.enter_context(
            not_logging("transformers.generation.configuration_utils", "generation flags are not valid")
        )
        stack.enter_context(warnings.catch_warnings())
        for message in _WARNED:
            warnings.filterwarnings("ignore", re.escape(message))
        yield
