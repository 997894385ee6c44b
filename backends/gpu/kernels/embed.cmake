# cmake -DPTX=<file, or nothing> -DOUTPUT=<file> -P embed.cmake writes the definition of ptx().
set(text "")
if(PTX)
  file(READ ${PTX} text)
endif()
file(WRITE ${OUTPUT} "#include \"backends/gpu/kernels/ptx.h\"
const char* hvd::kernels::ptx() { return R\"ptx(${text})ptx\"; }
")
