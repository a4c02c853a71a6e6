import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { type IRenderMime, IRenderMimeRegistry } from '@jupyterlab/rendermime';
import React from 'react';

import { Api } from '../api';
import { View } from '../polling';
import { type Bundle, MIME_TYPE, readCard } from './bundle';
import { JobCard, type Services } from './job-card';

class CardRenderer extends View implements IRenderMime.IRenderer {
  private model?: IRenderMime.IMimeModel;

  constructor(private readonly services: Services) {
    super();
    this.addClass('dtrain-live-card');
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.model = model;
    this.update();
    return Promise.resolve();
  }

  protected content(): React.ReactNode {
    return this.model && <JobCard saved={readCard(this.model.data)} save={this.save} {...this.services} />;
  }

  private readonly save = (data: Bundle): void => this.model?.setData({ data });
}

const renderer: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-dtrain:card',
  description: "Keeps a job's card live without the kernel.",
  autoStart: true,
  requires: [IRenderMimeRegistry],
  activate({ commands, serviceManager }, registry: IRenderMimeRegistry) {
    const api = new Api(serviceManager.serverSettings);
    const factory: IRenderMime.IRendererFactory = {
      // Every card is sanitized, in a trusted notebook too.
      safe: true,
      mimeTypes: [MIME_TYPE],
      createRenderer: ({ sanitizer }) => new CardRenderer({ api, commands, sanitizer }),
    };
    registry.addFactory(factory, 0);
  },
};

export const plugins: JupyterFrontEndPlugin<void>[] = [renderer];
