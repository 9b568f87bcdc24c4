//! What a module's code did in training.
//!
//! It counts the scenes in which something happened, not how often it did. A loop is left once in
//! many rounds, and by that count V8 would take all that follows a loop for rare.

use wasmparser::Operator;

/// A profile has one of these for each function that the module defines, in their order.
pub struct FunctionProfile {
    /// The scenes in which it ran.
    pub scenes: u32,
    /// One for each instruction that [`is_branch`], in their order.
    pub branches: Vec<Branch>,
}

/// The scenes in which it went each way. One scene may count for both.
#[derive(Clone, Copy)]
pub struct Branch {
    pub taken: u32,
    pub passed: u32,
}

impl Branch {
    /// Whether it will be taken, if one way is more than twice as common as the other.
    pub fn prediction(self) -> Option<bool> {
        let (rarer, commoner) = (self.taken.min(self.passed), self.taken.max(self.passed));
        (commoner > 2 * rarer).then_some(self.taken > self.passed)
    }
}

/// The instructions that can have a hint.
pub fn is_branch(instruction: &Operator<'_>) -> bool {
    matches!(instruction, Operator::If { .. } | Operator::BrIf { .. })
}
