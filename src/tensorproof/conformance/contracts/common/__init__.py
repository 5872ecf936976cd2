"""What the families share: dtypes, layouts, data, bounds, cases and the fuzzer's drafts."""
