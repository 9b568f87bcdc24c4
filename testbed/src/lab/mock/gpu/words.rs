//! The text of an answer. It follows from the prompt alone, so it can be taken up at any word.

use serde_json::Value;

use super::Prompt;

const WORDS: [&str; 16] = [
    " the", " river", " runs", " past", " old", " stone", " mills", " and", " then", " turns",
    " east", " under", " a", " wide", " grey", " sky",
];
/// How many of a prompt's own last words may happen to be such words.
const MOST_OWN_WORDS: usize = 8;

#[derive(Clone)]
pub(super) struct Words {
    rng: fastrand::Rng,
    /// How many more the answer has, unless a cap says otherwise.
    left: u32,
}

impl Words {
    /// The same prompt gets the same answer, as at temperature 0.
    fn new(seed: u64, prompt: &Prompt) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed ^ prompt.digest);
        Self { left: rng.u32(50..=250), rng }
    }

    pub fn left(&self) -> u32 {
        self.left
    }

    pub fn next(&mut self) -> &'static str {
        self.left = self.left.saturating_sub(1);
        WORDS[self.rng.usize(..WORDS.len())]
    }

    /// The prompt and the rest of the answer, when `text` has the answer's beginning from
    /// `answer_at` on. Each word of that is one token of the prompt.
    pub fn after(seed: u64, text: &str, answer_at: usize) -> (Prompt, Self) {
        let (question, begun) = text.split_at(answer_at);
        let asked = Prompt::new(question);
        let mut words = Self::new(seed, &asked);
        if begun.is_empty() {
            return (asked, words);
        }
        let mut prompt = Prompt::new(text);
        prompt.tokens = asked.tokens;
        for _ in begun.split_whitespace() {
            words.next();
            prompt.tokens += 1;
        }
        (prompt, words)
    }

    /// Where a completion's prompt goes over into the answer to what came before, or else its end.
    pub fn find_answer(seed: u64, text: &str) -> usize {
        let (mut rest, mut starts) = (text, Vec::new());
        while let Some(before) = WORDS.iter().find_map(|word| rest.strip_suffix(word)) {
            starts.push(before.len());
            rest = before;
        }
        let is_answer = |at: &usize| {
            let mut words = Self::new(seed, &Prompt::new(&text[..*at]));
            text[*at..].split_whitespace().all(|word| word == words.next().trim_start())
        };
        starts.into_iter().rev().take(MOST_OWN_WORDS).find(is_answer).unwrap_or(text.len())
    }
}

/// What a GPU with this seed answers, when the text of all messages together is `prompt`.
pub(crate) fn answer_to(seed: u64, prompt: &Prompt, tokens: u32) -> String {
    let mut words = Words::new(seed, prompt);
    (0..tokens).map(|_| words.next()).collect()
}

/// Adds all the text of a prompt or of messages.
pub(super) fn collect_text(value: &Value, text: &mut String) {
    match value {
        Value::String(string) => text.push_str(string),
        Value::Array(items) => items.iter().for_each(|item| collect_text(item, text)),
        Value::Object(members) => {
            let texts = ["content", "text"].into_iter().filter_map(|key| members.get(key));
            texts.for_each(|member| collect_text(member, text));
        }
        _ => {}
    }
}
