"""Pure sampling: episode lengths, options and a seed give a plan. No I/O."""
