from ._images import from_images as from_images
from ._images import from_mask as from_mask
from ._shapes import circle as circle
from ._shapes import grid as grid
from ._shapes import line as line
from ._shapes import sphere as sphere
