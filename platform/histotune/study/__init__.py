"""The study API: planning, running and resuming stages."""
