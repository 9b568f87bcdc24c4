//! Gives a module the layout that its profile calls for.
//!
//! V8 writes machine code roughly in the order of the functions, so the commonest come first. Within
//! a function it moves to the end whatever a [branch hint] calls unlikely. An engine that does not know
//! these hints skips their section.
//!
//! [branch hint]: https://github.com/WebAssembly/branch-hinting

use std::cmp::Reverse;

use anyhow::Result;
use wasm_encoder::reencode::{Error, Reencode};
use wasm_encoder::{
    BranchHint, BranchHints, CodeSection, FunctionSection, Module, NameMap, NameSection, RawSection,
};
use wasmparser::{
    CodeSectionReader, FunctionBody, FunctionSectionReader, Name, Naming, Parser, Payload,
};

use crate::module::{count_imports, rewrite};
use crate::profile::{FunctionProfile, is_branch};

/// A call to a function below this index is a byte shorter. wasm-opt has put the most called ones
/// there, so they keep their places.
const SHORT_INDICES: usize = 128;

pub fn apply(module: &[u8], profile: &[FunctionProfile]) -> Result<Vec<u8>> {
    let imports = count_imports(module)?;
    let mut order: Vec<usize> = (0..profile.len()).collect();
    let (_, movable) = order.split_at_mut(SHORT_INDICES.saturating_sub(imports).min(profile.len()));
    movable.sort_by_key(|&old| Reverse(profile[old].scenes));
    let reordered = rewrite(&mut Reorder::new(imports, &order), module)?;
    let hints = hints(&reordered, imports, order.iter().map(|&old| &profile[old]))?;
    insert_hints(&reordered, &hints)
}

struct Reorder<'a> {
    /// For each new place among the defined functions, the old one.
    order: &'a [usize],
    /// For each old function index, the new one.
    indices: Vec<u32>,
}

impl<'a> Reorder<'a> {
    fn new(imports: usize, order: &'a [usize]) -> Self {
        let mut indices: Vec<u32> = (0..).take(imports + order.len()).collect();
        for (new, old) in order.iter().enumerate() {
            indices[imports + old] = (imports + new) as u32;
        }
        Self { order, indices }
    }
}

impl Reencode for Reorder<'_> {
    type Error = std::convert::Infallible;

    fn function_index(&mut self, old: u32) -> Result<u32, Error> {
        Ok(self.indices[old as usize])
    }

    fn parse_function_section(
        &mut self,
        functions: &mut FunctionSection,
        section: FunctionSectionReader<'_>,
    ) -> Result<(), Error> {
        let types: Vec<u32> = section.into_iter().collect::<Result<_, _>>()?;
        self.order.iter().for_each(|&old| _ = functions.function(types[old]));
        Ok(())
    }

    fn parse_code_section(
        &mut self,
        code: &mut CodeSection,
        section: CodeSectionReader<'_>,
    ) -> Result<(), Error> {
        let bodies: Vec<FunctionBody<'_>> = section.into_iter().collect::<Result<_, _>>()?;
        self.order.iter().try_for_each(|&old| self.parse_function_body(code, bodies[old].clone()))
    }

    /// A module that is built for profiling keeps its functions' names, which must stay in order.
    fn parse_custom_name_subsection(
        &mut self,
        section: &mut NameSection,
        names: Name<'_>,
    ) -> Result<(), Error> {
        let Name::Function(names) = names else { return Ok(()) };
        let mut names: Vec<Naming<'_>> = names.collect::<Result<_, _>>()?;
        names.sort_by_key(|old| self.indices[old.index as usize]);
        let mut map = NameMap::new();
        names.iter().for_each(|old| map.append(self.indices[old.index as usize], old.name));
        section.functions(&map);
        Ok(())
    }
}

/// `profile` is in the order of this module's functions.
fn hints<'a>(
    module: &[u8],
    imports: usize,
    profile: impl Iterator<Item = &'a FunctionProfile>,
) -> Result<BranchHints> {
    let mut functions = (imports as u32..).zip(profile);
    let mut all = BranchHints::new();
    for payload in Parser::new(0).parse_all(module) {
        if let Payload::CodeSectionEntry(body) = payload?
            && let Some((index, function)) = functions.next()
        {
            let hints = hints_for(&body, function)?;
            if !hints.is_empty() {
                all.function_hints(index, hints);
            }
        }
    }
    Ok(all)
}

fn hints_for(body: &FunctionBody<'_>, profile: &FunctionProfile) -> Result<Vec<BranchHint>> {
    let (mut branches, mut hints) = (profile.branches.iter(), Vec::new());
    for instruction in body.get_operators_reader()?.into_iter_with_offsets() {
        let (instruction, offset) = instruction?;
        if is_branch(&instruction)
            && let Some(is_taken) = branches.next().and_then(|branch| branch.prediction())
        {
            hints.push(BranchHint {
                branch_func_offset: (offset - body.range().start) as u32,
                branch_hint_value: is_taken.into(),
            });
        }
    }
    Ok(hints)
}

/// They count only if they stand before the code.
fn insert_hints(module: &[u8], hints: &BranchHints) -> Result<Vec<u8>> {
    let mut hinted = Module::new();
    for payload in Parser::new(0).parse_all(module) {
        let payload = payload?;
        if matches!(payload, Payload::CodeSectionStart { .. }) {
            hinted.section(hints);
        }
        if let Some((id, range)) = payload.as_section() {
            let data = &module[range.start as usize..range.end as usize];
            hinted.section(&RawSection { id, data });
        }
    }
    Ok(hinted.finish())
}
