"""The path of every prediction, from `service.py` on. Nothing here knows a transport."""
