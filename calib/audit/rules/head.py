from calib.quantize.fit import check_head as check_head
