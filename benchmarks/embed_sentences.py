"""Embed WordNet's glosses, shuffled, with all-MiniLM-L6-v2, for the search benchmarks. It takes a few minutes.

    python benchmarks/embed_sentences.py

It writes all 117,659 glosses, the first 40,000 separately, and 1,100,000 contextual token embeddings: 2 GB in total.

It needs Debian's `wordnet-base`, and downloads the model from Hugging Face.
"""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from tokenizers import Padding, Tokenizer
from workloads import GLOSSES_PATH, SENTENCES_PATH, TOKENS_PATH

MODEL_NAME, BATCH_SIZE = "Xenova/all-MiniLM-L6-v2", 64
SENTENCE_COUNT, TOKEN_COUNT = 40_000, 1_100_000

# The token ID of "the". Lower IDs are special tokens, punctuation and single characters.
FIRST_WORD_TOKEN_ID = 1996


def load_glosses():
    files = [Path("/usr/share/wordnet") / f"data.{part_of_speech}" for part_of_speech in ("noun", "verb", "adj", "adv")]
    lines = [line for file in files for line in file.read_text().splitlines() if " | " in line]
    return [lines[i].split(" | ")[1].strip() for i in np.random.default_rng(0).permutation(len(lines))]


def embed_texts(texts):
    """Return the mean token vector of each of `texts`, and all word token vectors. Batches are sorted by length."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL_NAME, "tokenizer.json")).compile()
    session = InferenceSession(hf_hub_download(MODEL_NAME, "onnx/model.onnx"))
    sentence_vectors, word_vectors = np.empty((len(texts), 384), np.float32), []
    for batch in np.array_split(np.argsort([len(text) for text in texts]), len(texts) // BATCH_SIZE):
        encodings = tokenizer.encode_batch([texts[i] for i in batch], padding=Padding())
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        token_vectors = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        sentence_vectors[batch] = (token_vectors * mask[:, :, None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
        word_vectors.append(token_vectors[(mask == 1) & (ids >= FIRST_WORD_TOKEN_ID)])
    return sentence_vectors, np.concatenate(word_vectors)


if __name__ == "__main__":
    SENTENCES_PATH.parent.mkdir(parents=True, exist_ok=True)
    sentence_vectors, word_vectors = embed_texts(load_glosses())
    np.save(SENTENCES_PATH, sentence_vectors[:SENTENCE_COUNT])
    np.save(GLOSSES_PATH, sentence_vectors)
    np.save(TOKENS_PATH, word_vectors[np.random.default_rng(0).permutation(len(word_vectors))[:TOKEN_COUNT]])
