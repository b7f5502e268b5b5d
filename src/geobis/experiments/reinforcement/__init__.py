"""Reinforcement learning: policies, their episodes, and evolution strategies."""
