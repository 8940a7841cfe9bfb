from ._dream_scores import dream_scores as dream_scores
from ._panel_stability import panel_stability as panel_stability
from ._random_panel_null import random_panel_null as random_panel_null
from ._rank_entries import rank_entries as rank_entries
