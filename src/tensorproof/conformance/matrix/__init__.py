"""Choose cells, run their cases on a subject, and judge the results, all in one process."""
