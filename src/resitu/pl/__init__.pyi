from ._cells import cells as cells
from ._cross_validation import cross_validation as cross_validation
from ._embryo import embryo as embryo
from ._embryo_3d import embryo_3d as embryo_3d
from ._panel import panel as panel
from ._profile import profile as profile
from ._ranking import ranking as ranking
from ._weights import weights as weights
