//! The module in an interpreter, and Envoy's callbacks to it.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use wasmi::{Instance, Linker, Module, Store, Val};

use super::host::{self, CONFIGURATION, Context, Headers, Host};
use crate::probes::FLAGS;

/// The name of a direction in its callbacks, and the ABI's numbers for its headers and its body.
#[derive(Clone, Copy)]
pub struct Side(&'static str, u32, u32);

pub const REQUEST: Side = Side("request", host::REQUEST_HEADERS, host::REQUEST_BODY);
pub const RESPONSE: Side = Side("response", host::RESPONSE_HEADERS, host::RESPONSE_BODY);

/// What a callback returns to send its data on.
const CONTINUE: i32 = 0;

pub struct Vm {
    store: Store<Host>,
    instance: Instance,
    last_context: u32,
}

impl Vm {
    pub fn start(module: &Module) -> Result<Self> {
        let mut linker = Linker::new(module.engine());
        for import in module.imports() {
            let (name, kind) = (import.name().to_owned(), import.ty().func());
            let kind = kind.with_context(|| format!("its import {name} is no function"))?.clone();
            linker.func_new(
                import.module(),
                import.name(),
                kind,
                move |caller, args, status| {
                    // None of the wider arguments matters.
                    let args: Vec<_> =
                        args.iter().map(|arg| arg.i32().unwrap_or(0) as u32).collect();
                    status.fill(Val::I32(host::answer(caller, &name, &args)? as i32));
                    Ok(())
                },
            )?;
        }
        let mut store = Store::new(module.engine(), Host::default());
        let instance = linker.instantiate_and_start(&mut store, module)?;
        let mut vm = Self { store, instance, last_context: 0 };
        vm.call("_initialize", &[])?;
        Ok(vm)
    }

    /// Gives the new root context.
    pub fn configure(&mut self, root_id: &str, configuration: &str) -> Result<u32> {
        let root = self.create(0)?;
        self.set_property(root, "plugin_root_id", root_id.as_bytes());
        self.context(root).buffers.insert(CONFIGURATION, configuration.into());
        let accepted = self.callback("configure", root, &[configuration.len() as u32])? != 0;
        ensure!(accepted, "{}", self.store.data().last_log);
        Ok(root)
    }

    /// Gives a new stream of this root context.
    pub fn create(&mut self, root: u32) -> Result<u32> {
        self.last_context += 1;
        let id = self.last_context;
        self.context(id).root = if root == 0 { id } else { root };
        self.callback("context_create", id, &[root])?;
        Ok(id)
    }

    /// `path` has a dot between its parts.
    pub fn set_property(&mut self, id: u32, path: &str, value: &[u8]) {
        self.context(id).properties.insert(path.replace('.', "\0"), value.into());
    }

    /// Gives the headers as the module has left them.
    pub fn headers(&mut self, id: u32, side: Side, headers: Headers) -> Result<Headers> {
        let (Side(name, map, _), count) = (side, headers.len() as u32);
        self.context(id).headers.insert(map, headers);
        self.callback(&format!("{name}_headers"), id, &[count, 0])?;
        Ok(self.context(id).headers[&map].clone())
    }

    pub fn body(&mut self, id: u32, side: Side, chunk: &[u8], end: bool) -> Result<()> {
        let Side(name, _, body) = side;
        let buffer = self.context(id).buffers.entry(body).or_default();
        buffer.extend(chunk);
        let size = buffer.len() as u32;
        if self.callback(&format!("{name}_body"), id, &[size, end.into()])? == CONTINUE {
            self.context(id).buffers.remove(&body);
        }
        self.deliver_messages()
    }

    /// Ends a stream, and gives its timeline. That is empty unless it was an attempt.
    pub fn close(&mut self, id: u32) -> Result<Vec<u8>> {
        for name in ["done", "log", "delete"] {
            self.callback(name, id, &[])?;
        }
        let timeline = self.context(id).properties.remove("tokenclock").unwrap_or_default();
        self.store.data_mut().contexts.remove(&id);
        self.deliver_messages()?;
        Ok(timeline)
    }

    /// Lets time pass, with the ticks that fall in it.
    pub fn wait(&mut self, time: Duration) -> Result<()> {
        let until = self.store.data().now + time;
        while let Some((due, root)) = self.store.data_mut().tick.take_if(|(due, _)| *due <= until) {
            self.store.data_mut().now = due;
            self.callback("tick", root, &[])?;
        }
        self.store.data_mut().now = until;
        Ok(())
    }

    /// The token and the headers of the latest callout.
    pub fn callout(&self) -> Result<(u32, Headers)> {
        let latest = self.store.data().callouts.iter().enumerate().next_back();
        latest.map(|(token, headers)| (token as u32, headers.clone())).context("it made no callout")
    }

    pub fn flags(&mut self) -> Result<&mut [u8]> {
        let flags = self.instance.get_memory(&self.store, FLAGS).context("it has no probes")?;
        Ok(flags.data_mut(&mut self.store))
    }

    /// Calls `proxy_on_<name>`.
    pub fn callback(&mut self, name: &str, id: u32, args: &[u32]) -> Result<i32> {
        self.store.data_mut().current = id;
        let result = self.call(&format!("proxy_on_{name}"), &[&[id], args].concat())?;
        for (id, body) in std::mem::take(&mut self.store.data_mut().resumed) {
            self.context(id).buffers.remove(&body);
        }
        Ok(result)
    }

    fn deliver_messages(&mut self) -> Result<()> {
        while let (root, 1..) = self.store.data().queue {
            self.callback("queue_ready", root, &[0])?;
        }
        Ok(())
    }

    fn call(&mut self, name: &str, args: &[u32]) -> Result<i32> {
        let function = self.instance.get_func(&self.store, name);
        let function = function.with_context(|| format!("it exports no {name}"))?;
        let args: Vec<_> = args.iter().map(|&arg| Val::I32(arg as i32)).collect();
        let mut results = vec![Val::I32(0); function.ty(&self.store).results().len()];
        let called = function.call(&mut self.store, &args, &mut results);
        called.with_context(|| format!("{name} failed after `{}`", self.store.data().last_log))?;
        Ok(results.first().and_then(Val::i32).unwrap_or(0))
    }

    fn context(&mut self, id: u32) -> &mut Context {
        self.store.data_mut().context(id)
    }
}
