//! Makes a copy of a module that notes which functions run, and which way each branch goes.
//!
//! The notes are flags of one byte in a second memory, where they disturb nothing. A function has one
//! for itself, and then two for each branch: taken, and passed.

use anyhow::Result;
use wasm_encoder::reencode::{Error, Reencode, utils};
use wasm_encoder::{
    CodeSection, ConstExpr, ExportKind, ExportSection, GlobalSection, GlobalType, MemArg,
    MemArgTarget, MemorySection, MemoryType, ValType,
};
use wasmparser::{ExportSectionReader, FunctionBody, GlobalSectionReader, MemorySectionReader};

use crate::module::rewrite;
use crate::profile::{Branch, FunctionProfile, is_branch};

/// The name under which the copy exports its flags.
pub const FLAGS: &str = "flags";

const PAGE_BYTES: u64 = 64 << 10;

pub struct Probed {
    pub module: Vec<u8>,
    branch_counts: Vec<usize>,
}

pub fn add(module: &[u8]) -> Result<Probed> {
    // A branch takes at least two bytes, so there are fewer flags than the module has bytes.
    let pages = (module.len() as u64).div_ceil(PAGE_BYTES);
    let mut prober = Prober { pages, ..Prober::default() };
    let module = rewrite(&mut prober, module)?;
    Ok(Probed { module, branch_counts: prober.branch_counts })
}

impl Probed {
    /// `counts` says for each flag how many scenes have set it.
    pub fn read(&self, counts: &[u32]) -> Vec<FunctionProfile> {
        let mut counts = counts.iter();
        let mut next = || counts.next().copied().unwrap_or(0);
        let function = |&count| FunctionProfile {
            scenes: next(),
            branches: (0..count).map(|_| Branch { taken: next(), passed: next() }).collect(),
        };
        self.branch_counts.iter().map(function).collect()
    }
}

/// It expects what rustc makes: a module that defines its memory and globals, and imports only functions.
#[derive(Default)]
struct Prober {
    pages: u64,
    memory: u32,
    /// The global that keeps a branch's condition while its flag is set.
    condition: u32,
    flag_count: u64,
    branch_counts: Vec<usize>,
}

impl Prober {
    /// The place of the first of `count` new flags.
    fn take_flags(&mut self, count: u64) -> MemArg {
        let offset = self.flag_count;
        self.flag_count += count;
        MemArg { offset, align: 0, target: MemArgTarget::Memory(self.memory), ordering: None }
    }
}

impl Reencode for Prober {
    type Error = std::convert::Infallible;

    fn parse_memory_section(
        &mut self,
        memories: &mut MemorySection,
        section: MemorySectionReader<'_>,
    ) -> Result<(), Error> {
        utils::parse_memory_section(self, memories, section)?;
        self.memory = memories.len();
        memories.memory(MemoryType {
            minimum: self.pages,
            maximum: None,
            memory64: false,
            shared: false,
            page_size_log2: None,
        });
        Ok(())
    }

    fn parse_global_section(
        &mut self,
        globals: &mut GlobalSection,
        section: GlobalSectionReader<'_>,
    ) -> Result<(), Error> {
        utils::parse_global_section(self, globals, section)?;
        self.condition = globals.len();
        let kind = GlobalType { val_type: ValType::I32, mutable: true, shared: false };
        globals.global(kind, &ConstExpr::i32_const(0));
        Ok(())
    }

    fn parse_export_section(
        &mut self,
        exports: &mut ExportSection,
        section: ExportSectionReader<'_>,
    ) -> Result<(), Error> {
        utils::parse_export_section(self, exports, section)?;
        exports.export(FLAGS, ExportKind::Memory, self.memory);
        Ok(())
    }

    fn parse_function_body(
        &mut self,
        code: &mut CodeSection,
        body: FunctionBody<'_>,
    ) -> Result<(), Error> {
        let mut function = self.new_function_with_parsed_locals(&body)?;
        function.instructions().i32_const(0).i32_const(1).i32_store8(self.take_flags(1));
        let mut branch_count = 0;
        for instruction in body.get_operators_reader()? {
            let instruction = instruction?;
            if is_branch(&instruction) {
                branch_count += 1;
                let mut probe = function.instructions();
                probe.global_set(self.condition).global_get(self.condition).i32_eqz();
                probe.i32_const(1).i32_store8(self.take_flags(2)).global_get(self.condition);
            }
            function.instruction(&self.instruction(instruction)?);
        }
        self.branch_counts.push(branch_count);
        code.function(&function);
        Ok(())
    }
}
