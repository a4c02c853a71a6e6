import type { CommandRegistry } from '@lumino/commands';
import * as React from 'react';

import { type Api, ApiError, type JobDetail } from '../api';
import { isLive, Message } from '../common';
import { usePolled, View } from '../polling';
import { jobsIcon } from '../common/icon';
import { Artifacts } from './artifacts';
import { Code, type Languages } from './code';
import { Told } from './controls';
import { Curves } from './curves';
import { Header } from './header';
import { Log } from './log';
import { Nodes } from './nodes';
import { Failure, Receipt } from './reports';
import { type Tab, Tabs } from './tabs';

const LIVE_PAUSE = 1000;
const ENDED_PAUSE = 2000; // it may yet be deleted
const [GONE, DAMAGED] = [404, 409];

export interface Services {
  api: Api;
  commands: CommandRegistry;
  languages: Languages;
}

export class JobView extends View {
  constructor(
    readonly jobId: string,
    private readonly services: Services,
  ) {
    super();
    this.addClass('dtrain-job');
    Object.assign(this.title, { label: jobId, caption: `Job ${jobId}`, icon: jobsIcon });
  }

  protected content(): React.ReactNode {
    return <Job id={this.jobId} {...this.services} onName={this.rename} />;
  }

  private readonly rename = (name: string): void => {
    this.title.label = name;
  };
}

function Job({
  id,
  onName,
  ...services
}: Services & { id: string; onName: (name: string) => void }): JSX.Element {
  const { api, commands } = services;
  const { data, error, refresh } = usePolled(
    React.useCallback(signal => api.job(id, signal), [api, id]),
    job => (isLive(job.state) ? LIVE_PAUSE : ENDED_PAUSE),
  );
  const name = data?.name || id;
  React.useEffect(() => onName(name), [name, onName]);

  // What was last seen stays up while the server is away, but not once the server says that it is no more.
  const status = error instanceof ApiError ? error.status : 0;
  const job = status === GONE || status === DAMAGED ? undefined : data;
  const run = (command: string) => void commands.execute(command, { id }).finally(refresh);
  return (
    <Told.Provider value={error}>
      <Header id={id} job={job} damaged={status === DAMAGED} run={run} />
      {error && <Message kind="error">{error.message}</Message>}
      {job && (
        <>
          <div className="dtrain-job-warnings">
            {job.warnings.map((warning, index) => (
              <Message key={index} kind="warning">
                Warning: {warning}
              </Message>
            ))}
          </div>
          <Tabs tabs={tabsOf(job, services)} first={job.failure ? 'Error' : 'Log'} />
        </>
      )}
    </Told.Provider>
  );
}

function tabsOf(job: JobDetail, { api, languages }: Services): Tab[] {
  return [
    ...(job.failure ? [{ name: 'Error', content: <Failure failure={job.failure} /> }] : []),
    { name: 'Log', content: <Log api={api} job={job} /> },
    { name: 'Curves', content: <Curves api={api} job={job} /> },
    { name: 'Nodes', count: job.nodes.length, content: <Nodes job={job} /> },
    { name: 'Code', content: <Code api={api} id={job.id} languages={languages} /> },
    { name: 'Receipt', content: <Receipt job={job} /> },
    { name: 'Artifacts', count: job.artifact_count, content: <Artifacts api={api} job={job} /> },
  ];
}
