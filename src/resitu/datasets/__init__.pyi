from ._drosophila import drosophila as drosophila
from ._heart import heart as heart
from ._intestine import intestine as intestine
from ._liver import liver as liver
from ._mixture import mixture as mixture
from ._toy_embryo import toy_embryo as toy_embryo
from ._toy_section import toy_section as toy_section
from ._zebrafish import zebrafish_atlas as zebrafish_atlas
