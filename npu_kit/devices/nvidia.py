"""The matrix units of NVIDIA's chips, as Khattak and Mikaitis recorded them (doi:10.1145/3830409)."""

from npu_kit.budget.matrix_unit import MatrixUnit, MatrixUnits

_CAREFUL = 128  # float8 products, after which a sound kernel moves a narrow unit's sum to float32

UNITS = {  # by the first of the words that the names of such cards hold
    ("V100", "V100S"): MatrixUnits(MatrixUnit(4, 23)),
    ("A100", "A800", "A30", "A2"): MatrixUnits(MatrixUnit(8, 24), MatrixUnit(4, 24)),
    ("L40S", "L40", "L4", "Ada"): MatrixUnits(MatrixUnit(8, 24), MatrixUnit(4, 24), MatrixUnit(16, 13, _CAREFUL)),
    ("H100", "H200", "H800", "H20", "GH200"): MatrixUnits(
        MatrixUnit(16, 25), MatrixUnit(8, 25), MatrixUnit(32, 13, _CAREFUL)
    ),
    ("B200", "GB200"): MatrixUnits(MatrixUnit(16, 25), MatrixUnit(8, 25), MatrixUnit(32, 25)),  # float8: as published
}
COARSEST = MatrixUnit(4, 23)  # the V100's, whose bias is the largest that was recorded
