"""From ids to more ids: the cached step, the draw, constraints, the loop and chat."""
