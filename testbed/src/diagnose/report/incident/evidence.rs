//! The sentences that say why an incident is taken for what it is.

use std::collections::BTreeSet;

use super::demand::Demand;
use super::origin::Origin;
use super::{Kind, commonest, weight};
use crate::diagnose::report::clock::Names;
use crate::diagnose::report::clock::symptom::{Judged, Symptom};
use crate::diagnose::report::format::{self, count, counted, observed_time, share};
use crate::diagnose::report::stats::weighted_quantile;

pub struct Evidence<'a> {
    pub kind: Kind,
    pub origin: &'a Origin<'a>,
    /// The backend's attempts while the trouble lasted.
    pub on_backend: Vec<&'a Judged<'a>>,
    pub demand: Option<Demand>,
    pub names: &'a Names,
}

fn typical(attempts: &[&Judged], figure: fn(&Judged) -> Option<f32>) -> Option<f64> {
    let values = attempts.iter().filter_map(|it| Some((figure(it)?.into(), it.weight)));
    weighted_quantile(values.collect(), 0.5)
}

impl Evidence<'_> {
    fn at_origin(&self) -> impl Iterator<Item = &Judged<'_>> {
        self.on_backend.iter().copied().filter(|it| self.origin.holds(it))
    }

    /// The share of the origin's attempts that had the trouble.
    pub fn share_hit(&self) -> f64 {
        weight(self.origin.troubled.iter().copied()) as f64 / weight(self.at_origin()).max(1) as f64
    }

    /// Whether a backend left some attempts unanswered and served the others as ever, and the log
    /// cannot tell which of its replicas had them.
    pub fn is_unnamed_part(&self) -> bool {
        self.kind == Kind::StoppedAnswering
            && self.share_hit() <= 0.7
            && self.on_backend.iter().all(|it| it.point.replica.is_none())
    }

    pub fn text(&self) -> String {
        let sentences = [Some(self.symptoms()), self.others(), self.demand()];
        sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    fn symptoms(&self) -> String {
        let troubled = &self.origin.troubled;
        let hit = weight(troubled.iter().copied());
        if self.origin.symptom.is_none() {
            let signal = commonest(troubled.iter().filter_map(|it| it.point.signal));
            let why = signal.map(|signal| format!(", mostly on the signal {signal}"));
            let calls = counted(hit, "call");
            return format!("The filter passed it over for {calls}{}.", why.unwrap_or_default());
        }
        let (failed, slow): (Vec<&Judged>, Vec<&Judged>) =
            troubled.iter().partition(|it| it.point.failed);
        let mut parts = Vec::new();
        if let Some(ending) = commonest(failed.iter().map(|it| it.point.ending)) {
            let ending = format::name(self.names.endings.name(ending));
            parts.push(format!("{} failed, mostly with {ending}", count(weight(failed))));
        }
        for symptom in [Symptom::LateFirstToken, Symptom::SlowTokens, Symptom::Queued] {
            let these: Vec<_> =
                slow.iter().copied().filter(|it| it.symptom == Some(symptom)).collect();
            let time = |figure| observed_time(typical(&these, figure));
            let what = match symptom {
                _ if these.is_empty() => continue,
                Symptom::LateFirstToken if these.iter().all(|it| !it.point.answered) => format!(
                    "were given up after about {} with no token, where normal is {}",
                    time(|it| it.point.wait),
                    time(|it| it.normal_wait)
                ),
                Symptom::LateFirstToken => format!(
                    "waited about {} for a first token, where normal is {}",
                    time(|it| it.point.wait),
                    time(|it| it.normal_wait)
                ),
                Symptom::SlowTokens => format!(
                    "took about {} a token, where normal is {}",
                    time(|it| it.point.per_token),
                    time(|it| it.normal_per_token)
                ),
                _ => format!(
                    "waited about {} for a slot in the filter",
                    time(|it| Some(it.point.queue))
                ),
            };
            parts.push(format!("{} {what}", count(weight(these))));
        }
        let all = weight(self.at_origin()).max(hit);
        format!("Of its {} in that time, {}.", counted(all, "attempt"), parts.join("; "))
    }

    /// How the rest of the backend did.
    fn others(&self) -> Option<String> {
        self.origin.symptom?;
        if self.is_unnamed_part() {
            let well: Vec<_> = self.at_origin().filter(|it| it.symptom.is_none()).collect();
            let first_token = typical(&well, |it| it.point.first_token())
                .map(|ms| format!(", with a first token in {}", format::time(ms)));
            return Some(format!(
                "The others were served as usual{}, which a queue would not allow. That is how it \
                 looks when one replica in {:.0} stands still, but these timelines name no replica.",
                first_token.unwrap_or_default(),
                (1.0 / self.share_hit()).max(2.0)
            ));
        }
        let replicas = |troubled_only: bool| {
            let attempts =
                self.on_backend.iter().filter(|it| !troubled_only || it.symptom.is_some());
            let ids: BTreeSet<_> = attempts.filter_map(|it| it.point.replica).collect();
            ids.len() as u64
        };
        if self.origin.replicas.is_empty() {
            let (hit, all) = (count(replicas(true)), replicas(false));
            return (all > 1).then(|| format!("It hit {hit} of its {}.", counted(all, "replica")));
        }
        let siblings = || self.on_backend.iter().copied().filter(|it| !self.origin.holds(it));
        let all = weight(siblings());
        Some(format!(
            "On the backend's other replicas, {} of {} failed or were slow.",
            share(weight(siblings().filter(|it| it.symptom.is_some())), all),
            counted(all, "attempt")
        ))
    }

    fn demand(&self) -> Option<String> {
        let demand = self.demand.as_ref()?;
        let (unit, seconds) = if demand.before < 1.0 { ("minute", 60.0) } else { ("second", 1.0) };
        let rates = format!(
            "Calls came at {:.1} a {unit} as it began, and at {:.1} before",
            demand.during * seconds,
            demand.before * seconds
        );
        Some(match demand.tenant.filter(|_| self.kind == Kind::BurstOfCalls) {
            Some(tenant) => format!(
                "{rates}. Tenant {} sent most of the extra ones.",
                format::name(self.names.tenants.name(tenant))
            ),
            None => format!("{rates}."),
        })
    }
}
