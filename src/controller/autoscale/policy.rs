//! How many servers each kind of policy asks for.

use crate::{
    api::{
        Squad,
        autoscale::Capacity,
        session::SessionState,
        squad::{Amount, Share},
        tally::{Counter, Tally},
    },
    controller::set::census::{Member, Standing, count, departure_order},
};

pub struct Demand<'a> {
    pub squad: &'a Squad,
    /// The servers that count as the Squad's replicas.
    pub members: Vec<&'a Member>,
    /// Requests that are waiting for one of its servers.
    pub waiting: u32,
}

/// A number of servers, and how it was reached.
pub type Answer = (u32, String);

fn is_allocated(member: &Member) -> bool {
    member.session == Some(SessionState::Allocated)
}

/// The room to keep beside what is in use.
fn margin(buffer: &Amount, used: i128) -> i128 {
    match buffer.share() {
        Share::Count(count) => count.into(),
        Share::Percent(percent) => divide_up(used * 100, i128::from(100 - percent.min(99))) - used,
    }
}

fn divide_up(amount: i128, each: i128) -> i128 {
    (amount + each - 1).div_euclid(each)
}

fn servers(number: i128) -> u32 {
    u32::try_from(number.max(0)).unwrap_or(u32::MAX)
}

impl Demand<'_> {
    pub fn allocated(&self) -> u32 {
        count(self.members.iter().filter(|member| is_allocated(member)))
    }

    pub fn buffer(&self, buffer: &Amount) -> Answer {
        // A server that is winding down holds a place, and is no buffer.
        let busy = count(self.members.iter().filter(|it| is_allocated(it) || it.standing == Standing::Withdrawn));
        let margin = margin(buffer, busy.into());
        let wanted = i128::from(busy) + i128::from(self.waiting) + margin;
        (servers(wanted), format!("{busy} in use, {} waiting, and a buffer of {margin}", self.waiting))
    }

    pub fn capacity(&self, tally: Tally, policy: &Capacity) -> Result<Answer, String> {
        let key = &policy.key;
        let fresh = self.squad.spec.template.spec.usage(tally).ok_or_else(|| format!("the template has no {key:?}"))?;
        if fresh.room() <= 0 {
            return Err(format!("a new server has no room in {key:?}"));
        }
        let usage = |member: &Member| member.server.spec.usage(tally).unwrap_or(Counter { count: 0, capacity: 0 });
        let in_service = || self.members.iter().copied().filter(|member| member.standing != Standing::Withdrawn);
        let mut room: i128 = in_service().map(|it| i128::from(usage(it).room())).sum();
        let mut capacity: i128 = in_service().map(|it| i128::from(usage(it).capacity)).sum();
        let used = self.members.iter().filter(|it| is_allocated(it)).map(|it| i128::from(usage(it).count)).sum();
        let needed = margin(&policy.buffer, used) + i128::from(self.waiting);
        let (least, most) = (i128::from(policy.min_capacity), policy.max_capacity.map_or(i128::MAX, i128::from));

        let (each_room, each_capacity) = (i128::from(fresh.room()), i128::from(fresh.capacity));
        let short = divide_up(needed - room, each_room).max(divide_up(least - capacity, each_capacity));
        let mut wanted = i128::from(count(self.members.iter())) + short.min((most - capacity) / each_capacity).max(0);
        if short <= 0 || capacity > most {
            for member in departure_order(in_service(), self.squad.spec.scheduling) {
                let (its_room, its_capacity) = (i128::from(usage(member).room()), i128::from(usage(member).capacity));
                let can_be_spared = capacity > most || room - its_room >= needed && capacity - its_capacity >= least;
                if member.has_session() || !can_be_spared {
                    break;
                }
                (wanted, room, capacity) = (wanted - 1, room - its_room, capacity - its_capacity);
            }
        }
        Ok((servers(wanted), format!("{used} of {key} in use, and room for {needed} more")))
    }
}
