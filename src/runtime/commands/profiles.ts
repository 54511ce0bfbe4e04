import { EagerError } from '../../protocol/errors.js';
import { defaultProfileEvents } from '../../protocol/limits.js';
import { Profile } from '../profile.js';
import type { Context, Handlers } from './context.js';

export const profileHandlers: Handlers<'profile.start' | 'profile.stop'> = {
  'profile.start'({ maximumEvents }, context) {
    if (context.session.profile) {
      throw new EagerError('FAILED_PRECONDITION', 'A profile is being recorded already. End it with profile.stop.');
    }
    replaceProfile(context, new Profile(maximumEvents ?? defaultProfileEvents, context.session.tenant.quota));
    return () => ({});
  },

  'profile.stop'(_, context) {
    const { profile } = context.session;
    if (!profile)
      throw new EagerError('FAILED_PRECONDITION', 'No profile is being recorded. Send profile.start first.');
    replaceProfile(context, undefined);
    context.task.waits = true;
    return () => profile.finish();
  },
};

function replaceProfile({ session, task }: Context, next: Profile | undefined): void {
  const previous = session.profile;
  session.profile = next;
  task.record({
    commit: () => previous?.close(),
    undo() {
      next?.close();
      if (session.profile === next) session.profile = previous;
      else previous?.close();
    },
  });
}
