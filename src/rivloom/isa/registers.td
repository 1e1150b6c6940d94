// As much of a RISC-V target as the instructions below need, under LLVM's own names for it.

let Namespace = "RISCV" in {
  def sub_16 : SubRegIndex<16>;
  def sub_32 : SubRegIndex<32>;
  foreach size = [1, 2, 4] in foreach half = [0, 1] in
    def sub_vrm#size#_#half : SubRegIndex<-1, -1>;

  class Numbered<string name, int number, list<Register> parts = [],
                 list<SubRegIndex> indices = []> : Register<name> {
    let HWEncoding = number;
    let SubRegs = parts;
    let SubRegIndices = indices;
  }

  foreach n = 0...31 in {
    def X#n : Numbered<"x"#n, n>;
    def F#n#_H : Numbered<"f"#n, n>;
    def F#n#_F : Numbered<"f"#n, n, [!cast<Register>("F"#n#"_H")], [sub_16]>;
    def F#n#_D : Numbered<"f"#n, n, [!cast<Register>("F"#n#"_F")], [sub_32]>;
    def V#n : Numbered<"v"#n, n>;
  }
  foreach size = [2, 4, 8] in {
    defvar half = !div(size, 2);
    defvar suffix = !if(!eq(half, 1), "", "M"#half);
    foreach n = !range(0, 32, size) in
      def V#n#M#size : Numbered<"v"#n, n,
          [!cast<Register>("V"#n#suffix), !cast<Register>("V"#!add(n, half)#suffix)],
          [!cast<SubRegIndex>("sub_vrm"#half#"_0"), !cast<SubRegIndex>("sub_vrm"#half#"_1")]>;
  }
  def VL : Register<"vl">;
  def VTYPE : Register<"vtype">;
}

class Class<list<ValueType> types, int size, dag members>
    : RegisterClass<"RISCV", types, size, members> {
  let Size = size;
}
class Groups<int size> {
  list<Register> members = !foreach(n, !range(0, 32, size), !cast<Register>("V"#n#"M"#size));
}

defvar MaskTypes = [nxv1i1, nxv2i1, nxv4i1, nxv8i1, nxv16i1, nxv32i1, nxv64i1];

def GPR : Class<[XLenVT], XLenVT.Size, (sequence "X%u", 0, 31)>;
def FPR16 : Class<[f16, bf16], 16, (sequence "F%u_H", 0, 31)>;
def FPR32 : Class<[f32], 32, (sequence "F%u_F", 0, 31)>;
def FPR64 : Class<[f64], 64, (sequence "F%u_D", 0, 31)>;
def VMV0 : Class<MaskTypes, 64, (add V0)>;
def VR : Class<[nxv8i8, nxv4i8, nxv2i8, nxv1i8, nxv4i16, nxv2i16, nxv1i16, nxv2i32, nxv1i32,
                nxv1i64, nxv4f16, nxv2f16, nxv1f16, nxv4bf16, nxv2bf16, nxv1bf16, nxv2f32,
                nxv1f32, nxv1f64] # MaskTypes, 64, (sequence "V%u", 0, 31)>;
def VRM2 : Class<[nxv16i8, nxv8i16, nxv4i32, nxv2i64, nxv8f16, nxv8bf16, nxv4f32, nxv2f64], 128,
                 (add Groups<2>.members)>;
def VRM4 : Class<[nxv32i8, nxv16i16, nxv8i32, nxv4i64, nxv16f16, nxv16bf16, nxv8f32, nxv4f64], 256,
                 (add Groups<4>.members)>;
def VRM8 : Class<[nxv64i8, nxv32i16, nxv16i32, nxv8i64, nxv32f16, nxv32bf16, nxv16f32, nxv8f64],
                 512, (add Groups<8>.members)>;

def VMaskOp : RegisterOperand<VMV0> {
  let PrintMethod = "printVMaskReg";
  let EncoderMethod = "getVMaskReg";
}
def frmarg : Operand<XLenVT> {
  let PrintMethod = "printFRMArg";
}

def RISCVInstrInfo : InstrInfo;
def RISCV : Target {
  let InstructionSet = RISCVInstrInfo;
}
defm : RemapAllTargetPseudoPointerOperands<GPR>;

class Encoded<dag outs, dag ins, string syntax, int size> : Instruction {
  let Namespace = "RISCV";
  let OutOperandList = outs;
  let InOperandList = ins;
  let AsmString = syntax;
  let Size = size;
}
