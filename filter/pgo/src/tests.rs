//! The steps on small modules. The end-to-end tests run what they make of the real one.

use wasmi::{Engine, Instance, Module, Store};
use wasmparser::{KnownCustom, Name, Operator, Parser, Payload};

use crate::{inlining, layout, optimise, probes};

/// `f(n)` adds up `1..=n`. Above 100 it gives `rare(n)` instead, through the table.
fn module() -> Vec<u8> {
    let (filler, padding) = ("(func)".repeat(200), "(nop)".repeat(200));
    let text = format!(
        r#"(module
          (type $one (func (param i32) (result i32)))
          (memory 1) (global (mut i32) (i32.const 0)) (table funcref (elem $rare))
          {filler}
          (func $rare (type $one) (i32.sub (i32.const 0) (local.get 0)))
          (func $add (param i32 i32) (result i32) (i32.add (local.get 0) (local.get 1)))
          (func $f (export "f") (param $n i32) (result i32) (local $sum i32)
            {padding}
            (if (i32.gt_u (local.get $n) (i32.const 100))
              (then (return (call_indirect (type $one) (local.get $n) (i32.const 0)))))
            (block $counted
              (br_if $counted (local.get $n))
              (return (i32.const 0)))
            (loop $more
              (local.set $sum (call $add (local.get $sum) (local.get $n)))
              (br_if $more (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
            (local.get $sum)))"#
    );
    wat::parse_str(text).unwrap()
}

/// Gives `f(n)`, and the flags that it has set if the module has probes.
fn run(module: &[u8], n: i32) -> (i32, Vec<u8>) {
    let module = Module::new(&Engine::default(), module).unwrap();
    let mut store = Store::new(module.engine(), ());
    let instance = Instance::new(&mut store, &module, &[]).unwrap();
    let result = instance.get_typed_func(&store, "f").unwrap().call(&mut store, n).unwrap();
    let flags = instance.get_memory(&store, probes::FLAGS).map(|flags| flags.data(&store).to_vec());
    (result, flags.unwrap_or_default())
}

/// Each argument of `f` is a scene.
fn trained_on(scenes: &[i32]) -> Vec<u8> {
    let probed = probes::add(&module()).unwrap();
    let flags: Vec<_> = scenes.iter().map(|&n| run(&probed.module, n).1).collect();
    let count = |place: usize| flags.iter().map(|scene| u32::from(scene[place])).sum();
    let counts: Vec<u32> = (0..flags[0].len()).map(count).collect();
    layout::apply(&module(), &probed.read(&counts)).unwrap()
}

/// Each hint as the instruction that it points at, and whether that is expected to be taken.
fn hints(module: &[u8]) -> Vec<(&'static str, bool)> {
    let (mut places, mut found, mut index) = (Vec::new(), Vec::new(), 0);
    for payload in Parser::new(0).parse_all(module) {
        match payload.unwrap() {
            Payload::CustomSection(section) => {
                let KnownCustom::BranchHints(functions) = section.as_known() else { continue };
                for function in functions.into_iter().map(Result::unwrap) {
                    places
                        .extend(function.hints.into_iter().map(|it| (function.func, it.unwrap())));
                }
            }
            Payload::CodeSectionEntry(body) => {
                for (_, hint) in places.iter().filter(|(function, _)| *function == index) {
                    let mut code = body.get_operators_reader().unwrap().into_iter_with_offsets();
                    let at = body.range().start + u64::from(hint.func_offset);
                    let name = match code.find(|it| it.as_ref().unwrap().1 == at) {
                        Some(Ok((Operator::If { .. }, _))) => "if",
                        Some(Ok((Operator::BrIf { .. }, _))) => "br_if",
                        _ => "no branch",
                    };
                    found.push((name, hint.taken));
                }
                index += 1;
            }
            _ => {}
        }
    }
    found
}

fn named_functions(module: &[u8]) -> Vec<(u32, &str)> {
    for payload in Parser::new(0).parse_all(module) {
        if let Payload::CustomSection(section) = payload.unwrap()
            && let KnownCustom::Name(mut parts) = section.as_known()
            && let Some(Ok(Name::Function(names))) = parts.next()
        {
            return names.map(|it| it.map(|it| (it.index, it.name)).unwrap()).collect();
        }
    }
    Vec::new()
}

#[test]
fn a_module_computes_the_same_after_each_step() {
    let (decoyed, probed) =
        (inlining::prevent(&module()).unwrap(), probes::add(&module()).unwrap());
    for changed in [decoyed, probed.module, trained_on(&[3, 4])] {
        assert_eq!([0, 4, 100, 101].map(|n| run(&changed, n).0), [0, 10, 5050, -101]);
    }
}

#[test]
fn only_a_large_function_that_calls_gets_the_decoys_and_they_never_run() {
    let profile = |module: &[u8]| {
        let probed = probes::add(module).unwrap();
        probed.read(&run(&probed.module, 4).1.into_iter().map(u32::from).collect::<Vec<_>>())
    };
    let (before, after) = (profile(&module()), profile(&inlining::prevent(&module()).unwrap()));
    let added = before.iter().zip(&after).map(|(old, new)| new.branches.len() - old.branches.len());
    assert_eq!(added.skip(200).collect::<Vec<_>>(), [0, 0, 1]);
    assert_eq!(after[before.len()..].iter().map(|it| it.scenes).collect::<Vec<_>>(), [0, 0]);
}

#[test]
fn a_branch_is_hinted_the_way_that_most_scenes_take_it_but_a_loop_is_not() {
    assert_eq!(hints(&trained_on(&[90, 90, 90, 0, 500])), [("if", false), ("br_if", true)]);
    assert_eq!(hints(&trained_on(&[500])), [("if", true)]);
    assert_eq!(hints(&trained_on(&[90, 0, 500])), []);
}

#[test]
fn the_commonest_functions_come_first_after_those_with_short_indices() {
    let trained = trained_on(&[3, 0, 4, 500]);
    assert_eq!(named_functions(&trained), [(128, "f"), (129, "add"), (130, "rare")]);
}

#[test]
fn what_is_not_the_filter_is_refused_with_the_cause() {
    let error = |bytes: &[u8]| format!("{:#}", optimise(bytes).unwrap_err());
    assert!(error(b"<html>").starts_with("it is no WebAssembly module"));
    assert_eq!(error(&module()), "it does not serve healthy calls: it exports no _initialize");
}
