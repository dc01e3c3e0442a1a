// Every op of the dialect.

include "moe/Dialect/Attributes.td"
include "moe/Dialect/LayerOps.td"
include "moe/Dialect/CollectiveOps.td"
include "moe/Dialect/PrimitiveOps.td"
include "moe/Dialect/GradientOps.td"
include "moe/Dialect/StageOps.td"
