"""The demo's classifier as a function, so that both sides pay for, and learn from, the very same thing."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class Sentiment:
    def __init__(
        self, model: str, label: str, mean: float = 0.0, deviation: float = 1.0, device: str = "cpu"
    ) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModelForSequenceClassification.from_pretrained(model).to(device)
        self._column = self._model.config.label2id[label]
        self._mean, self._deviation = mean, deviation

    @torch.no_grad()
    def score(self, prompts: list[str], completions: list[str]) -> list[float]:
        """The label's log-odds, less 5 for a reply of under 8 words, normalised."""
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        tokens = self._tokenizer(texts, padding=True, return_tensors="pt").to(self._model.device)
        logits = self._model(**tokens).logits.cpu()
        is_short = torch.tensor([len(completion.split()) < 8 for completion in completions])
        rewards = logits[:, self._column] - logits[:, 1 - self._column] - 5 * is_short
        return ((rewards - self._mean) / self._deviation).tolist()
