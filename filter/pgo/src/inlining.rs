//! Keeps V8 from inlining, which rustc has done already where it pays.
//!
//! Envoy runs V8 without the tier that counts calls. So V8 inlines the first sixty calls that it meets
//! in a function, however rare, until that is several times its size. The copies only scatter the code.
//!
//! A module cannot switch this off. But a function can begin with sixty calls that do nothing: V8
//! spends its allowance on those, and they compile to nothing. They stand behind a condition that never
//! holds, so an engine that inlines in another way only tests that.

use std::convert::Infallible;

use anyhow::Result;
use wasm_encoder::reencode::{Error, Reencode, utils};
use wasm_encoder::{BlockType, CodeSection, Function, FunctionSection, TypeSection};
use wasmparser::{
    CodeSectionReader, FunctionBody, FunctionSectionReader, Operator, TypeSectionReader,
};

use crate::module::{count_imports, rewrite};

/// V8's `InliningTree::kMaxInlinedCount`.
const MOST_INLINED: usize = 60;

/// V8 also allows a function no more than twice its own bytes, and the sixty calls take about 300.
const SMALLEST_FUNCTION: usize = 160;

pub fn prevent(module: &[u8]) -> Result<Vec<u8>> {
    let mut decoys = Decoys { imports: count_imports(module)? as u32, ..Decoys::default() };
    rewrite(&mut decoys, module)
}

/// It adds two functions: an empty one, and after it one that makes the other calls to that.
#[derive(Default)]
struct Decoys {
    imports: u32,
    type_index: u32,
    empty: u32,
}

impl Reencode for Decoys {
    type Error = Infallible;

    fn parse_type_section(
        &mut self,
        types: &mut TypeSection,
        section: TypeSectionReader<'_>,
    ) -> Result<(), Error> {
        utils::parse_type_section(self, types, section)?;
        self.type_index = types.len();
        types.ty().function([], []);
        Ok(())
    }

    fn parse_function_section(
        &mut self,
        functions: &mut FunctionSection,
        section: FunctionSectionReader<'_>,
    ) -> Result<(), Error> {
        utils::parse_function_section(self, functions, section)?;
        self.empty = self.imports + functions.len();
        functions.function(self.type_index).function(self.type_index);
        Ok(())
    }

    fn parse_code_section(
        &mut self,
        code: &mut CodeSection,
        section: CodeSectionReader<'_>,
    ) -> Result<(), Error> {
        utils::parse_code_section(self, code, section)?;
        for calls in [0, MOST_INLINED - 1] {
            let mut function = Function::new([]);
            (0..calls).for_each(|_| _ = function.instructions().call(self.empty));
            function.instructions().end();
            code.function(&function);
        }
        Ok(())
    }

    fn parse_function_body(
        &mut self,
        code: &mut CodeSection,
        body: FunctionBody<'_>,
    ) -> Result<(), Error> {
        let mut function = self.new_function_with_parsed_locals(&body)?;
        let instructions: Vec<_> =
            body.get_operators_reader()?.into_iter().collect::<Result<_, _>>()?;
        let may_inline = instructions.iter().any(|instruction| match instruction {
            Operator::Call { function_index } => *function_index >= self.imports,
            _ => false,
        });
        if may_inline && body.as_bytes().len() >= SMALLEST_FUNCTION {
            let mut start = function.instructions();
            start.memory_size(0).i32_eqz().if_(BlockType::Empty).call(self.empty + 1).end();
        }
        for instruction in instructions {
            function.instruction(&self.instruction(instruction)?);
        }
        code.function(&function);
        Ok(())
    }
}
