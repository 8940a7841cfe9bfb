from ._dream_entry import DreamEntry as DreamEntry
from ._dream_entry import read_dream_entry as read_dream_entry
from ._dream_entry import write_dream_entry as write_dream_entry
from ._read_atlas import read_atlas as read_atlas
from ._read_counts import read_counts as read_counts
