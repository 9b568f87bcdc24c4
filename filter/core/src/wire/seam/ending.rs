//! The last events of an answer that needs no further attempt.

use super::Form;
use super::delivered::{Block, Delivered};

pub const BLOCK_STOP: &str =
    "event: content_block_stop\ndata: {\"type\":\"content_block_stop\",\"index\":0}\n\n";
const MESSAGE_STOP: &str = "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n";
const DONE: &str = "data: [DONE]\n\n";

pub fn write(form: Form, delivered: &Delivered, cap: Option<u64>) -> Option<String> {
    let is_ollama = matches!(form, Form::OllamaChat | Form::OllamaGenerate);
    if delivered.has_end_marker() {
        return Some(String::new());
    }
    if delivered.is_lost() || delivered.is_lines() != Some(is_ollama) {
        return None;
    }
    let marker = if form == Form::Anthropic { MESSAGE_STOP } else { DONE };
    if delivered.is_finished() {
        return Some(marker.into());
    }
    let tokens = delivered.tokens();
    if tokens < cap? || delivered.text().is_err() {
        return None;
    }
    let [id, created, model] =
        delivered.names().each_ref().map(|name| name.as_deref().unwrap_or("null"));
    let (object, output) = match form {
        Form::Chat => ("chat.completion.chunk", r#""delta":{}"#),
        Form::Completions => ("text_completion", r#""text":"""#),
        Form::OllamaChat => ("", r#""message":{"role":"assistant","content":""}"#),
        Form::OllamaGenerate => ("", r#""response":"""#),
        Form::Anthropic => {
            let stop = if delivered.block() == Block::Open { BLOCK_STOP } else { "" };
            return Some(format!(
                "{stop}event: message_delta\ndata: {{\"type\":\"message_delta\",\
                 \"delta\":{{\"stop_reason\":\"max_tokens\",\"stop_sequence\":null}},\
                 \"usage\":{{\"output_tokens\":{tokens}}}}}\n\n{marker}"
            ));
        }
    };
    Some(if is_ollama {
        format!(
            "{{\"model\":{model},\"created_at\":{created},{output},\
             \"done\":true,\"done_reason\":\"length\",\"eval_count\":{tokens}}}\n"
        )
    } else {
        format!(
            "data: {{\"id\":{id},\"object\":\"{object}\",\"created\":{created},\"model\":{model},\
             \"choices\":[{{\"index\":0,{output},\"finish_reason\":\"length\"}}]}}\n\n{marker}"
        )
    })
}
