use serde_json::{Value, json};

use super::{
    history, orders,
    progress::{Progress, State},
    wait::{Awaited, FAILED, Goal, HELD, verdict},
};
use crate::{
    api::{GameServerSet, Object, Squad, names::annotation},
    controller::squad::revision::{new_set, replace_template},
    fixtures::{self, at, merged, pod_template},
};

fn conditions(all: &[(&str, &str, &str)]) -> Value {
    all.iter().map(|(name, status, reason)| json!({"type": name, "status": status, "reason": reason})).collect()
}

/// A Squad whose canary, revision 2, waits at its threshold, but for `patch`.
#[expect(clippy::needless_pass_by_value, reason = "callers write json! in place")]
fn canary(patch: Value) -> Squad {
    let mut squad = json!(fixtures::squad(json!({"strategy": {"type": "CanaryUpdate"}})));
    let held = conditions(&[("RolledOut", "False", "ThresholdReached")]);
    squad["status"] = json!({"observedGeneration": 1, "revision": 2, "conditions": held});
    merged(squad, &patch)
}

fn reporting(all: &[(&str, &str, &str)]) -> Value {
    json!({"status": {"conditions": conditions(all)}})
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

#[test]
fn a_pipeline_is_never_told_of_an_older_state() {
    let done = reporting(&[("RolledOut", "True", ""), ("Drained", "True", "")]);
    let done_but = |patch: Value| merged::<Value>(done.clone(), &patch);
    let cases = [
        (json!({}), State::AtThreshold, [Some(0), Some(HELD), Some(HELD)]),
        (annotated(annotation::PROMOTED, "1"), State::AtThreshold, [Some(0), Some(HELD), Some(HELD)]),
        (annotated(annotation::PROMOTED, "2"), State::RollingOut, [None; 3]),
        (reporting(&[("RolledOut", "False", "RollingOut")]), State::RollingOut, [None; 3]),
        (reporting(&[("Progressing", "False", "ProgressDeadlineExceeded")]), State::Failed, [Some(FAILED); 3]),
        (json!({"spec": {"paused": true}}), State::Paused, [Some(HELD); 3]),
        (json!({"status": null}), State::Pending, [None; 3]),
        (reporting(&[("RolledOut", "True", ""), ("Drained", "False", "")]), State::RolledOut, [Some(0), Some(0), None]),
        (done.clone(), State::Complete, [Some(0); 3]),
        (done_but(json!({"spec": {"paused": true}})), State::Complete, [Some(0); 3]),
        (done_but(json!({"metadata": {"generation": 2}})), State::Pending, [None; 3]),
        (done_but(json!({"spec": {"rollbackTo": {}}})), State::Pending, [None; 3]),
        (done_but(json!({"spec": {"rollbackTo": {}, "paused": true}})), State::Paused, [Some(HELD); 3]),
        (done_but(json!({"metadata": {"deletionTimestamp": at(0)}})), State::Deleting, [Some(FAILED); 3]),
    ];
    for (patch, state, codes) in cases {
        assert_eq!(Progress::of(&canary(patch.clone())).state, state, "{patch}");
        assert_eq!(
            [Goal::Threshold, Goal::RolledOut, Goal::Drained].map(|goal| verdict(state, goal)),
            codes,
            "{patch}"
        );
    }
}

#[test]
fn a_promotion_names_the_revision_that_is_held() {
    let in_place = |reason| {
        let status = json!({"revision": null, "conditions": conditions(&[("RolledOut", "False", reason)])});
        json!({"spec": {"strategy": {"type": "InplaceUpdate"}}, "status": status})
    };
    let cases = [
        (json!({}), Ok(Some("2"))),
        (in_place("ThresholdReached"), Ok(Some("3"))),
        (merged(in_place("ThresholdReached"), &second_template()), Ok(Some("2"))),
        (reporting(&[("RolledOut", "True", "")]), Ok(None)),
        (json!({"spec": {"strategy": {"type": "RollingUpdate"}}}), Ok(None)),
        (in_place("NotUpdatable"), Err(())),
        (json!({"spec": {"paused": true}}), Err(())),
        (json!({"metadata": {"generation": 2}}), Err(())),
    ];
    for (patch, expected) in cases {
        let promoted = orders::promote(&canary(patch.clone()), &shipped().1).map(|(squad, _)| squad).map_err(drop);
        let revision = promoted.as_ref().map(|squad| squad.annotation(annotation::PROMOTED)).map_err(drop);
        assert_eq!(revision, expected, "{patch}");
    }
}

fn second_template() -> Value {
    json!({"spec": {"template": {"spec": {"template": pod_template("game:2")}}}})
}

/// Revision 1, and revision 2 in the same set.
fn shipped() -> (Squad, [GameServerSet; 1]) {
    let second = canary(second_template());
    let set = new_set(&canary(json!({})), &[]).edited(|set| {
        set.metadata.name = Some("arena-a".into());
        set.annotate("kubernetes.io/change-cause", "a new\u{7} map");
        set.status = serde_json::from_value(json!({"replicas": 4, "allocatedReplicas": 1})).unwrap();
        replace_template(set, &second);
    });
    (second, [set])
}

#[test]
fn undo_is_checked_before_it_is_ordered() {
    let (squad, sets) = shipped();
    let undo = |squad: &Squad, sets: &[GameServerSet], wanted| match orders::undo(squad, sets, wanted) {
        Ok((squad, _)) => Ok(squad.spec.rollback_to.map(|it| it.revision)),
        Err(error) => Err(error.to_string()),
    };
    assert_eq!([0, 1, 2].map(|wanted| undo(&squad, &sets, wanted)), [Ok(Some(1)), Ok(Some(1)), Ok(None)]);
    assert_eq!(undo(&squad, &sets, 7), Err("revision 7 is not kept; these are: 1, 2".into()));
    assert_eq!(undo(&squad, &[new_set(&squad, &[])], 0), Err("it has no earlier revision".into()));
    assert_eq!(undo(&orders::pause(&squad, true).0, &sets, 0), Err("it is paused; resume it first".into()));
}

#[test]
fn history_has_the_revisions_that_were_updated_in_place() {
    let (squad, sets) = shipped();
    let expected = "\
REVISION      SET       IMAGES   SERVERS   ALLOCATED   CHANGE-CAUSE
1             arena-a   game:1   -         -           -
2 (current)   arena-a   game:2   4         1           a new\u{fffd} map";
    assert_eq!(history::render(&history::entries(&squad, &sets)), expected);
}

#[test]
fn a_restart_is_a_new_revision_or_an_error() {
    let squad = canary(json!({}));
    let hashes = [0, 1].map(|time| orders::restart(&squad, true, at(time)).unwrap().0.spec.template.hash());
    assert!(hashes[0] != hashes[1] && !hashes.contains(&squad.spec.template.hash()));
    assert!(orders::restart(&canary(json!({"spec": {"strategy": {"type": "InplaceUpdate"}}})), true, at(0)).is_err());
}

#[test]
fn a_restart_that_could_end_matches_has_to_be_confirmed() {
    let news = |patch, confirmed| orders::restart(&canary(patch), confirmed, at(0)).map(|(_, news)| news);
    assert!(news(json!({}), false).unwrap_err().to_string().contains("no sessions and has no deletable gates"));
    assert!(news(json!({}), true).unwrap().ends_with("any matches on it end"));
    for patch in [
        json!({"spec": {"template": {"spec": {"sdk": "Agones"}}}}),
        json!({"spec": {"template": {"spec": {"deletableGates": ["empty"]}}}}),
        json!({"spec": {"autoscale": {"buffer": 1, "maxReplicas": 2}}}),
        json!({"status": {"hasHadSessions": true}}),
    ] {
        assert!(news(patch, false).unwrap().ends_with("its matches go on"));
    }
}

#[test]
fn a_wait_fails_once_its_template_is_rolled_back_but_follows_a_rollback_that_came_first() {
    let rolling = canary(merged(second_template(), &reporting(&[("RolledOut", "False", "RollingOut")])));
    let ordered = merged(json!(rolling), &json!({"spec": {"rollbackTo": {}}}));
    let back = canary(reporting(&[("RolledOut", "True", "")]));
    let codes = |seen: &[&Squad]| {
        let mut awaited = Awaited::default();
        seen.iter().map(|squad| verdict(awaited.progress(squad).state, Goal::RolledOut)).collect::<Vec<_>>()
    };
    assert_eq!(codes(&[&rolling, &ordered, &back]), [None, None, Some(FAILED)]);
    assert_eq!(codes(&[&ordered, &back]), [None, Some(0)]);
}
