import type { CommandRegistry } from '@lumino/commands';
import * as React from 'react';

import type { Api, JobDetail } from '../api';
import { isLive, Message, withCode } from '../common';
import { View } from '../polling';
import { Artifacts } from './artifacts';
import { Code, type Languages } from './code';
import { PageError } from './controls';
import { Curves } from './curves';
import { Header } from './header';
import { Log } from './log';
import { Nodes } from './nodes';
import { Attempts, Failure, Receipt } from './reports';
import { RankStacks } from './stacks';
import { useSubject } from './subject';
import { type Tab, Tabs } from './tabs';

export interface Services {
  api: Api;
  commands: CommandRegistry;
  languages: Languages;
}

export interface PageProps extends Services {
  id: string;
  onName: (name: string) => void;
}

/** Shows the page of one job or sweep, in a tab that takes its name. */
export class PageView extends View {
  constructor(
    readonly subject: string,
    private readonly Page: React.ComponentType<PageProps>,
    private readonly services: Services,
  ) {
    super();
    this.addClass('dtrain-job');
    this.title.label = subject;
  }

  protected content(): React.ReactNode {
    return <this.Page id={this.subject} {...this.services} onName={this.rename} />;
  }

  private readonly rename = (name: string): void => {
    this.title.label = name;
  };
}

export function JobPage({ id, onName, ...services }: PageProps): JSX.Element {
  const { api, commands } = services;
  const load = React.useCallback((signal: AbortSignal) => api.job(id, signal), [api, id]);
  const { data: job, error, refresh, damaged } = useSubject(id, load, onName);
  const run = (command: string, target = id) =>
    void commands.execute(command, { id: target }).finally(refresh);
  return (
    <PageError.Provider value={error}>
      <Header id={id} job={job} damaged={damaged} run={run} />
      {error && <Message kind="error">{error.message}</Message>}
      {job && (
        <>
          <div className="dtrain-job-warnings">
            {job.warnings.map((warning, index) => (
              <Message key={index} kind="warning">
                Warning: {warning}
              </Message>
            ))}
            {job.usage.hints.map(hint => (
              <Message key={hint} kind="warning">
                Hint: {hint}
              </Message>
            ))}
            {isLive(job.state) && job.stacks?.reason === 'stalled' && (
              <Message kind="warning">{job.stacks.headline} See Stacks.</Message>
            )}
            {job.splits.map(split => (
              <Message key={split.text}>{withCode(split.text)}</Message>
            ))}
          </div>
          <Tabs tabs={tabsOf(job, services)} first={job.failure ? 'Error' : 'Log'} />
        </>
      )}
    </PageError.Provider>
  );
}

function tabsOf(job: JobDetail, { api, languages }: Services): Tab[] {
  return [
    ...(job.failure ? [{ name: 'Error', content: <Failure failure={job.failure} /> }] : []),
    { name: 'Log', content: <Log api={api} job={job} /> },
    { name: 'Curves', content: <Curves api={api} job={job} /> },
    { name: 'Nodes', count: job.nodes.length, content: <Nodes job={job} /> },
    ...(isLive(job.state) || job.stacks
      ? [{ name: 'Stacks', content: <RankStacks api={api} job={job} /> }]
      : []),
    ...(job.attempts.length
      ? [{ name: 'Attempts', count: job.attempt, content: <Attempts job={job} /> }]
      : []),
    { name: 'Code', content: <Code api={api} id={job.id} languages={languages} /> },
    { name: 'Receipt', content: <Receipt job={job} /> },
    { name: 'Artifacts', count: job.artifact_count, content: <Artifacts api={api} job={job} /> },
  ];
}
