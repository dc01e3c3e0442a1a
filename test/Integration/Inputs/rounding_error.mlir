// What a rounding loses is the result, so fusion must not drop the rounding.
!x = tensor<?x40xf32>

func.func @f(%x: !x) -> !x {
  %high = arith.truncf %x to_nearest_even : !x to tensor<?x40xbf16>
  %kept = arith.extf %high : tensor<?x40xbf16> to !x
  %lost = arith.subf %x, %kept : !x
  return %lost : !x
}
