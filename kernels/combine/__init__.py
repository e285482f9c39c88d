"""The merge of split-KV partial results."""
